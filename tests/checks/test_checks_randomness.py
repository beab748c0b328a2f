"""Random streams must differ between readers and epochs, follow the seed, and leave the trainer's alone."""

import random

import pytest
from simulator import Noise, Pipeline, changed, checked, dealt, judged, run, scenarios_of, shuffled, trace

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.randomness import draws
from repro_loader.checks.randomness.effects import effect_of
from repro_loader.history import events
from repro_loader.settings.options import Options

NAMES = ("duplicate-randomness", "repeated-epoch", "seed-ignored", "global-rng-clobbered")
OWN = Noise(lambda at, value: (at.seed, at.epoch, at.rank, at.worker, at.step))
COPIED = Noise(lambda at, value: (at.seed, at.epoch, at.rank, at.step))
RESTARTED = Noise(lambda at, value: (at.seed, at.rank, at.worker, at.step))
BY_INDEX = Noise(lambda at, value: (at.seed, value), fresh=True)


def randomness(pipeline, *scenarios, **options):
    return checked("randomness", pipeline, *scenarios, **options)


def noisy(*noise, **others):
    return Pipeline(noise=noise, **others)


@pytest.mark.parametrize("noise", [OWN, Noise(lambda at, value: (at.seed, at.epoch, value), fresh=True)])
def test_streams_that_follow_seed_epoch_and_reader_or_sample_pass(noise):
    pipeline = noisy(noise, shuffle=lambda at: (at.seed, at.epoch))
    assert randomness(pipeline, run(epochs=2), run(epochs=2, seed=1), run(2, 2, epochs=2)).passed(*NAMES)


def test_fresh_noise_says_nothing_of_an_order_that_cannot_be_followed():
    def part(**others):
        return randomness(noisy(OWN, stream=True, **others), run(epochs=2)).verdict.checks["repeated-epoch"].part

    assert (part(), "not on the order" in part(fields=lambda at, value: {})) == ("", True)


def test_a_pipeline_that_draws_nothing_is_not_checked():
    result = randomness(Pipeline(), run(1, 1, epochs=2), run(1, 1, epochs=2, seed=1))
    assert list(map(result.why_unchecked, NAMES)) == [
        "no fetch draws random numbers",
        "nothing draws random numbers",
        "no random draw affects the output",
        "no run loaded samples in the training process",
    ]
    result = randomness(noisy(OWN), run())
    assert list(map(result.why_unchecked, NAMES[1:3])) == ["no run had a second epoch", "only one seed ran"]


@pytest.mark.parametrize(("generator", "own"), [("global torch", False), ("global torch seeded at a.py:1", True)])
def test_the_seed_that_torch_draws_for_each_pass_is_not_the_pipelines_randomness(generator, own):
    begins, *rest = Pipeline(visible=False).events(run(epochs=2))
    drawn = trace([begins, rest[0], events.RankDraws([events.Draw(generator, "s", False)]), *rest[1:]], run(epochs=2))
    assert judged("randomness", drawn).passed("repeated-epoch", "global-rng-clobbered") == own


def test_reseeding_the_trainers_generator_fails():
    fact = judged("randomness", trace([events.GlobalReseeded("numpy", "data.py:3")])).only(
        "global-rng-clobbered", "of numpy"
    )
    assert (fact.site, fact.witness[0].partition(":")[0]) == ("data.py:3", "rank 0, epoch 0")


def test_workers_with_copies_of_one_generator_fail():
    result = randomness(noisy(COPIED), run(), run(1, 2), run(1, 3), run(1, 2, attempt=1), run(1, 2, start="spawn"))
    fact = result.only("duplicate-randomness", "Two workers draw the same random numbers from a random.Random,")
    assert fact.witness == [
        "epoch 0: rank 0 worker 0 (batch 0, sample 0) and rank 0 worker 1 (batch 1, sample 2) find it in the same state"
    ]
    assert (fact.site, "Each worker" in fact.fix, result.shown_by) == ("data.py:7", True, {run(1, 2), run(1, 3)})


def test_copies_that_only_spawn_makes_are_found():
    noise = Noise(lambda at, value: (COPIED if at.start == "spawn" else OWN).state(at, value))
    assert randomness(noisy(noise), run(1, 2), run(1, 2, start="spawn")).shown_by == {run(1, 2, start="spawn")}


def test_samples_that_each_reseed_alike_fail():
    noise = Noise(lambda at, value: 0, "global numpy seeded at data.py:9#1", fresh=True)
    fact = randomness(noisy(noise), run()).only("duplicate-randomness", "Two samples draw")
    assert ("from the global numpy generator" in fact.message, fact.site) == (True, "data.py:9")


def test_ranks_that_the_pipeline_seeds_alike_warn_and_those_that_the_harness_does_pass_unless_strict():
    fact = randomness(noisy(RESTARTED._replace(state=lambda at, value: at.step)), run(2)).only(
        NAMES[0], "Two ranks", "warning"
    )
    assert "Mix the rank" in fact.fix
    textbook = Noise(lambda at, value: (at.rank * (at.seeding == "per-rank"), at.step), "global torch")
    result = randomness(noisy(textbook), run(2))
    assert result.passed(NAMES[0])
    assert "torch's usual recipe" in str(randomness(noisy(textbook), run(2), strict=True).only(NAMES[0], "Two ranks"))


def test_copies_between_workers_are_not_hidden_by_those_between_ranks():
    randomness(noisy(Noise(lambda at, value: at.step)), run(2, 2)).only(NAMES[0], "Two workers")


def test_a_draw_with_no_effect_is_ignored():
    unused = Noise(lambda at, value: at.step, used=False)
    assert randomness(noisy(unused), run(1, 2, epochs=2)).passed(*NAMES[:2])


def test_equal_numbers_of_unknown_effect_are_not_checked():
    result = judged("randomness", noisy(Noise(lambda at, value: at.step)).run(run(1, 2, epochs=2)))
    assert "a random.Random gives the same numbers twice" in result.why_unchecked(*NAMES[:2])


def test_readers_that_shuffle_and_then_shard_must_share_that_stream():
    def share(at, values):
        return dealt(at, shuffled(values, at.generator))

    assert randomness(noisy(COPIED._replace(used=False), stream=True, share=share), run(1, 2)).passed(NAMES[0])


@pytest.mark.parametrize(("strangers", "excused"), [(0, True), (1, True), (8, False)])
@pytest.mark.parametrize("length", [{}, {"max_batches": 8}])
def test_readers_may_each_make_the_whole_stream_and_keep_a_share(strangers, excused, length):
    def fields(at, value):
        return {"id": value, "x": (at.generator, bool(at.workers) and value < strangers)}

    pipeline = noisy(COPIED._replace(used=False), stream=True, fields=fields, size=40 if length else 12)
    assert randomness(pipeline, run(**length), run(1, 2, **length)).passed(NAMES[0]) == excused


def test_each_suspect_costs_a_run_so_only_eight_are_followed():
    many = [COPIED._replace(name=f"generator{n}") for n in range(9)]
    assert len(judged("randomness", noisy(*many).run(run(1, 2))).evidence.wanted) == 8


def test_a_shuffle_that_repeats_fails():
    result = randomness(Pipeline(shuffle=lambda at: at.epoch // 2), run(epochs=2), run(2, epochs=3))
    fact = result.only("repeated-epoch", "Epoch 1 comes in the same shuffled order as epoch 0.")
    first = ", ".join(map(str, shuffled(range(12), (0, False))[:8]))
    assert fact.witness == ["a torch.Generator begins both epochs in the same state", f"both begin with {first}"]
    assert (fact.site, "set_epoch" in fact.fix, len(result.shown_by)) == ("sampler.py:5", True, 2)


def test_a_shuffle_that_repeats_needs_no_rerun_unless_fetches_draw_too():
    judged("randomness", Pipeline(shuffle=lambda at: 0).run(run(epochs=2))).only("repeated-epoch")
    for pipeline in (noisy(OWN, shuffle=lambda at: 0), Pipeline(lambda at, values: [0, 1, 2, 0], shuffle=lambda at: 0)):
        assert "could not be told" in judged("randomness", pipeline.run(run(epochs=2))).why_unchecked("repeated-epoch")


def test_a_fixed_split_under_a_fresh_shuffle_passes():
    pipeline = Pipeline(lambda at, values: shuffled(values, at.epoch), shuffle=lambda at: 0)
    assert randomness(pipeline, run(epochs=2)).passed("repeated-epoch")
    assert judged("randomness", pipeline.run(run(epochs=2))).found == {}


@pytest.mark.parametrize(
    ("noise", "share", "who", "severity"),
    [
        (RESTARTED, dealt, "reader", "error"),
        (BY_INDEX, dealt, "sample", "warning"),
        (BY_INDEX, lambda at, values: shuffled(values, at.epoch), "sample", "warning"),
        (BY_INDEX, lambda at, values: values[::-1], "sample", "warning"),
    ],
)
def test_repeated_augmentation_only_warns_where_each_sample_has_a_seed_of_its_own(noise, share, who, severity):
    result = randomness(noisy(noise, share=share), run(epochs=2), run(1, 2, epochs=2))
    fact = result.only("repeated-epoch", "Epoch 1 gets the same random augmentation as epoch 0.", severity)
    assert fact.witness == [f"a random.Random gives each {who} the same numbers in both"]
    assert len(result.shown_by) == 2


def shuffled_once(size=10, **others):
    return Pipeline(lambda at, values: shuffled(values, at.seed), size=size, **others)


TWO_SEEDS = run(epochs=2), run(epochs=2, seed=1)


def test_data_that_is_shuffled_only_when_built_warns():
    fact = randomness(shuffled_once(), *TWO_SEEDS).only("repeated-epoch", "it is shuffled only once", "warning")
    assert ("Shuffle in __iter__" in fact.fix, scenarios_of(fact)) == (True, list(TWO_SEEDS))
    assert fact.witness[0].startswith("both begin with")
    assert randomness(shuffled_once(9), *TWO_SEEDS).found == {}
    assert randomness(shuffled_once(40), *(each.but(max_batches=19) for each in TWO_SEEDS)).found
    assert randomness(shuffled_once(), run(), run(seed=1)).found == {}


def test_a_shuffle_with_a_constant_seed_is_told_from_an_order_that_is_sorted_by_something():
    constant = Pipeline(lambda at, values: shuffled(values, at.reseed == ["*", "build"]))
    randomness(constant, *TWO_SEEDS).only("repeated-epoch", "shuffled only once", "warning")
    assert randomness(Pipeline(lambda at, values: shuffled(values, 0)), *TWO_SEEDS).found == {}


def test_seeds_that_follow_the_epoch_only_without_workers_are_an_error():
    noise = Noise(lambda at, value: (value, 0 if at.workers else at.epoch), fresh=True)
    randomness(noisy(noise), run(epochs=2), run(1, 2, epochs=2)).only("repeated-epoch", "same random augmentation")


def blend(seed):
    """Each worker takes its next sample from one of two sources."""

    def share(at, values):
        picker, own = random.Random(repr((seed(at), at.generator))), dealt(at, values)
        sources = [own[: len(own) // 2], own[len(own) // 2 :]]
        return [picker.choice([each for each in sources if each]).pop() for _ in own]

    noise = [Noise(lambda at, value: (seed(at), at.step), used=False)]
    fields = lambda at, value: {"id": value, "source": value // 100}  # noqa: E731
    return randomness(Pipeline(share, 200, stream=True, noise=noise, fields=fields), run(), run(1, 2))


def test_workers_that_make_the_same_choices_warn():
    fact = blend(lambda at: 0).only("duplicate-randomness", "make the same choices", "warning")
    assert "field 'source'" in fact.witness[1]
    assert blend(lambda at: at.worker).passed("duplicate-randomness")


def test_digests_are_no_witness():
    pipeline = shuffled_once(stream=True, fields=lambda at, value: {"id": f"{value:016}"})
    assert randomness(pipeline, *TWO_SEEDS).only("repeated-epoch", severity="warning").witness == []


def test_batches_that_are_kept_and_replayed_fail():
    happened = shuffled_once().events(TWO_SEEDS[0])
    second_epoch = next(n for n, each in enumerate(happened) if isinstance(each, events.EpochEnd))
    kept = [each for n, each in enumerate(happened) if not isinstance(each, events.Fetch) or n < second_epoch]
    runs = trace(kept, TWO_SEEDS[0]), shuffled_once().run(TWO_SEEDS[1])
    reseeded = Pipeline(shuffle=lambda at: 0, size=10).run(changed(TWO_SEEDS[0], reseed=["*", "build"]))
    fact = judged("randomness", *runs, reseeded).only("repeated-epoch", "as from itertools.cycle")
    assert "set_epoch" not in fact.fix


def test_a_generator_that_ignores_the_seed_warns():
    fixed = Noise(lambda at, value: at.step)
    fact = randomness(noisy(fixed), run(), run(seed=1)).only("seed-ignored", "draws from a random.Random", "warning")
    assert (fact.witness, fact.site) == (["seeds 0 and 1 give the very same batches"], "data.py:7")
    adapted = randomness(noisy(fixed, built={"adapted": True}), run(), run(seed=1))
    assert "the target takes no env" in adapted.why_unchecked("seed-ignored")


@pytest.mark.parametrize(
    "noise",
    [Noise(lambda at, value: at.step, used=False), Noise(lambda at, value: (at.step, at.attempt))],
    ids=["no effect", "never repeats"],
)
def test_the_seed_is_not_blamed_without_a_repeatable_effect(noise):
    assert "no random draw" in randomness(noisy(noise), run(), run(seed=1)).why_unchecked("seed-ignored")


# Which draws count as the same


def use(start="s", *, fresh=False, instance=0, step=0, rank=0, worker=None, batch=0, position=None, content=None):
    draw = events.Draw("g", start, fresh, instance, step)
    return draws.Use(draw, rank, worker, batch, position, content or str((rank, batch)))


@pytest.mark.parametrize(
    ("one", "other", "duplicate"),
    [
        ({}, {"batch": 1}, True),
        ({}, {}, False),  # an image and its mask
        ({}, {"batch": None}, False),
        ({}, {"batch": 1, "instance": 1}, False),  # the transforms of one chain
        ({"fresh": True}, {"batch": 1, "instance": 1}, False),
        ({}, {"batch": 1, "instance": 1, "worker": 1}, True),
        ({"fresh": True}, {"batch": 1, "instance": 1, "fresh": True}, True),
        ({"fresh": True, "position": 3}, {"batch": 1, "fresh": True, "position": 3}, False),  # delivered again
        ({"fresh": True, "position": 3}, {"rank": 1, "fresh": True, "position": 3}, True),
        ({"fresh": True, "content": "c"}, {"rank": 1, "fresh": True, "content": "c"}, False),
        ({"position": 3}, {"batch": 1, "position": 3}, True),
    ],
)
def test_equal_numbers_are_duplicates_only_between_different_samples(one, other, duplicate):
    assert bool(draws.duplicates([use(**one), use(**other)])) == duplicate


@pytest.mark.parametrize(("seeds", "duplicate"), [("aabc", True), ("aabcd", False)])
def test_seeds_from_a_small_range_may_collide_now_and_then(seeds, duplicate):
    assert bool(draws.duplicates([use(seed, fresh=True, batch=n) for n, seed in enumerate(seeds)])) == duplicate


def test_a_draw_is_paired_with_one_of_its_own_rank_where_there_is_one():
    found = draws.duplicates([use(), use(rank=1), use(rank=1, worker=1, batch=1)])
    assert [each.rank for each in found["g", False]] == [1, 1]


def seeded(seeds, content="c"):
    return [use(seed, fresh=True, batch=n, position=n, content=content) for n, seed in enumerate(seeds)]


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        (seeded("abcd"), seeded("abcd"), {"g": True}),
        (seeded("ab"), seeded("ab"), {"g": False}),
        (seeded("abcdefgh"), seeded("abcdefyz"), {"g": True}),
        (seeded("abcdefgh"), seeded("abcdwxyz"), {}),
        (seeded("abcd") + [use()] * 4, seeded("abcd") + [use()] * 4, {"g": False}),
        (seeded("abcd"), seeded("abcd", "under fresh noise"), {}),
        (seeded("a"), seeded("a", "other sample"), {"g": False}),
        ([use("a"), use("b")], [use("a"), use("z")], {"g": False}),  # other samples draw other amounts
        ([use("a"), use("b")], [use("a"), use("z", fresh=True)], {}),
        ([use("a"), use("b")], [use("z"), use("b")], {}),
        ([use("a")], [use("a", worker=1)], {}),
        ([use("a")], [], {}),
    ],
)
def test_a_generator_repeats_for_each_sample_or_for_each_reader(first, second, found):
    assert draws.repeats(first, second) == found


def test_a_draw_that_belongs_to_no_one_sample_is_the_batchs():
    fetched = Pipeline(size=2).run(run())
    fetched.of(events.Fetch)[0].draws = [events.Draw("g", "s", False, step=step) for step in (None, 0, 1, 2)]
    assert [each.position for each in draws.uses(Evidence(Options()), fetched, 0)] == [None, 0, 1, None]


# What a generator's draws do


def effect(before, after, *, stream=True, others=(), **length):
    """`before` and `after` give each field's values, without the nudge and with it."""

    def table(at):
        return after if at.generator else before

    def share(at, values):
        return range(len(next(iter(table(at).values())))) if stream else table(at)["index"]

    def fields(at, value):
        return {path: values[at.step] for path, values in table(at).items()}

    pipeline = noisy(OWN._replace(used=False), *others, stream=stream, share=share, fields=fields)
    evidence = Evidence(Options(), [pipeline.run(run(**length))])
    while (found := effect_of(evidence, evidence.plain[0], OWN.name)) and evidence.wanted:
        evidence.add(map(pipeline.run, evidence.wanted))
    return found.name.lower()


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ({"id": "abcd"}, {"id": "abcd"}, "none"),
        ({"id": "abcd"}, {"id": "badc"}, "order"),
        ({"id": "aaaaaaaaab"}, {"id": "baaaaaaaaa"}, "order"),
        ({"id": "abcd", "x": "1234"}, {"id": "badc", "x": "5678"}, "order"),
        ({"id": "abcd", "x": "1234"}, {"id": "bxyz", "x": "5678"}, "content"),
        ({"id": "aaaabbbbb", "x": "123456789"}, {"id": "bbbbbaaaa", "x": "rstuvwxyz"}, "content"),
        ({"id": "abcde"}, {"id": "bcdef"}, "selection"),
        ({"id": "abcd", "x": "1234"}, {"id": "abcd", "x": "5678"}, "content"),
        ({"id": "abcd", "angle": "0011"}, {"id": "abcd", "angle": "1100"}, "content"),
        ({"id": "abcd", "x": "1234"}, {"id": "badc", "x": "1234"}, "order"),
    ],
)
def test_a_nudge_tells_content_from_order_in_a_stream(before, after, kind):
    assert effect(before, after) == kind


@pytest.mark.parametrize(
    ("before", "after", "kind"), [([0, 1, 2], [0, 2, 3], "selection"), ([2, 0, 1], [1, 2, 0], "order")]
)
def test_a_nudge_that_moves_indices_orders_or_selects(before, after, kind):
    assert effect({"index": before}, {"index": after}, stream=False) == kind


@pytest.mark.parametrize(
    ("ids", "alone", "whole", "kind"),
    [
        ("abcdef", True, False, "content"),
        ("abcdef", False, True, "content"),
        ("abcdef", False, False, "unknown"),
        ("uvwxyz", True, True, "content"),
        ("uvwxyz", True, False, "unknown"),
        ("uvwxyz", False, True, "unknown"),
    ],
)
def test_new_values_may_be_other_samples_in_a_prefix_or_beside_another_generator(ids, alone, whole, kind):
    others = [] if alone else [OWN._replace(name="other", used=False)]
    before, after = {"id": "abcdef", "x": "123456"}, {"id": ids, "x": "ABCDEF"}
    assert effect(before, after, others=others, max_batches=3 if whole else 2) == kind


@pytest.mark.parametrize(("noise", "size", "when"), [(OWN, 2, "drawn"), (OWN, 1, "epoch"), (BY_INDEX, 2, "epoch")])
def test_a_generator_that_goes_on_drawing_is_reseeded_only_after_its_first_draw(noise, size, when):
    evidence = Evidence(Options(), [noisy(noise, size=size).run(run())])
    effect_of(evidence, evidence.plain[0], noise.name)
    assert evidence.wanted == [run(reseed=[noise.name, when])]


def test_new_content_proves_nothing_where_a_plain_rerun_differs_too():
    restless = noisy(COPIED, fields=lambda at, value: {"id": value, "time": at.attempt})
    assert "could not be told" in randomness(restless, run(1, 2)).why_unchecked("duplicate-randomness")


@pytest.mark.parametrize(("count", "status"), [(8, "passed"), (9, "not-checked")])
def test_more_suspect_generators_than_are_followed_up_is_no_pass(count, status):
    harmless = [Noise(lambda at, value: at.step, f"g{number}", used=False) for number in range(count)]
    checks = checked("randomness", Pipeline(noise=harmless), run(1, 2, epochs=2)).verdict.checks
    assert (checks["duplicate-randomness"].status, checks["repeated-epoch"].status) == (status, status)


def test_an_order_that_was_drawn_ahead_of_its_epoch_is_still_the_same_order():
    def share(at, values):
        return shuffled(sorted(values), (0 if at.workers else at.epoch, at.generator))

    pipeline = Pipeline(share, shuffle=lambda at: at.epoch)
    fact = randomness(pipeline, run(epochs=2), run(1, 2, epochs=2)).only("repeated-epoch", "same shuffled order")
    assert (fact.runs[0].scenario.workers, "count its own epochs" in fact.fix) == (2, True)


def test_data_that_is_made_from_its_index_and_flipped_anew_repeats_no_augmentation():
    made = Noise(lambda at, value: value, fresh=True)
    pipeline = Pipeline(
        size=48, noise=(made,), fields=lambda at, value: {"id": value, "flip": at.epoch > 0 and value % 3 == 0}
    )
    assert randomness(pipeline, run(epochs=2)).found == {}
    assert randomness(Pipeline(size=48, noise=(made,)), run(epochs=2)).found == {"repeated-epoch": "warning"}
