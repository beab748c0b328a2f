"""Each epoch must deliver the data as the policy says."""

import pytest
from simulator import Noise, Pipeline, by_rank, checked, dealt, judged, run, scenarios_of, shuffled

from repro_loader.trace import events

NAMES = ("shard-overlap", "missing-samples")
POLICIES = ("auto", "exact", "padded", "dropped", "any")
ALL = list(range(12))
MIXED_UP = (ALL[:6], ALL[5:11])
FRESH_NOISE = [Noise(lambda at, value: (at.rank, at.worker, at.epoch, at.step))]

# A long epoch is judged from the ids of a sweep, by other code that must reach the same verdict.
recorded_and_swept = pytest.mark.parametrize(
    "length", [{}, {"max_batches": 1, "sweep": True}], ids=["recorded", "swept"]
)


def coverage(pipeline, *scenarios, **options):
    return checked("coverage", pipeline, *scenarios or (run(), run(2)), **{"seeding": "same", **options})


def everything(at, values):
    return values


@pytest.mark.parametrize("layout", [{}, {"stream": True}, {"keyed": True}], ids=["index", "content", "key"])
@recorded_and_swept
@pytest.mark.parametrize(
    ("shares", "overlaps", "misses"),
    [
        ((ALL[::2], ALL[1::2]), "", ""),
        (([*ALL[::2], 1], [*ALL[1::2], 0]), "exact dropped", ""),
        (([*ALL[::2], 1, 3], [*ALL[1::2], 0]), "exact dropped", ""),
        (([*ALL[::2], 1, 3], [*ALL[1::2], 0, 2]), "auto exact padded dropped", ""),
        ((ALL[:5], ALL[5:10]), "", "exact padded"),
        ((ALL[:5], ALL[5:9]), "", "exact padded"),
        ((ALL[:4], ALL[4:8]), "", "auto exact padded dropped"),
        (MIXED_UP, "auto exact dropped", "padded"),
        ((ALL[:6], ALL[:6]), "auto exact padded dropped any", ""),
    ],
    ids=["exact", "2 repeats", "3 repeats", "4 repeats", "2 gaps", "3 gaps", "4 gaps", "mixed up", "copies"],
)
def test_each_policy_allows_a_tail_of_less_than_one_global_batch(shares, overlaps, misses, length, layout):
    runs = [Pipeline(by_rank(*shares), **layout).run(run(ranks, **length)) for ranks in (1, 2)]
    for policy in POLICIES:
        result = judged("coverage", *runs, coverage=policy, allow=("uneven-ranks",))
        expected = [name for name, policies in zip(NAMES, (overlaps, misses), strict=True) if policy in policies]
        assert list(result.found) == expected, policy
        assert expected or result.passed(*NAMES)


@pytest.mark.parametrize(
    ("shares", "words"),
    [(([*ALL[::2], 1], [*ALL[1::2], 0]), "end with a few repeated"), ((ALL[:5], ALL[5:10]), "drop a few samples")],
)
@recorded_and_swept
def test_a_tail_is_a_note_under_auto_alone(shares, words, length):
    runs = run(**length), run(2, **length)
    assert words in coverage(Pipeline(by_rank(*shares)), *runs).notes
    assert "Some epochs" not in coverage(Pipeline(by_rank(*shares)), *runs, coverage="any").notes
    assert "Some epochs" not in coverage(Pipeline(), *runs).notes


@pytest.mark.parametrize(("share", "found"), [([5, 7, 8, 9], {}), ([4, 5, 7, 8], {"shard-overlap": "error"})])
def test_padding_and_then_drop_last_may_repeat_fewer_samples_than_there_are_ranks(share, found):
    assert coverage(Pipeline(by_rank(ALL[:6], [*share, 10, 11]), drop_last=True)).found == found


def test_an_overlap_says_which_samples_and_who():
    result = coverage(Pipeline(by_rank(*MIXED_UP)))
    fact = result.only("shard-overlap", "has 12 samples. In epoch 0, 1 delivery is a repeat, and 1 never come.")
    assert fact.witness == ["sample 5 came from rank 0 (batch 2), rank 1 (batch 0)", "never delivered: 11"]
    assert (scenarios_of(fact), fact.cause, result.shown_by) == ([run(2), run()], "sampler-over-ranks", {run(2)})


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ({}, "1, 2, 3, 4, 5, 6, 7, 8 and 1 more"),
        ({"stream": True}, "id=1, id=2, id=3, id=4, id=5, id=6, id=7, id=8 and"),
    ],
)
def test_a_gap_says_which_samples(layout, names):
    result = coverage(Pipeline(by_rank([0, 10], [11]), **layout))
    assert f"never delivered: {names}" in result.only("missing-samples", "never delivers 9 of the 12").witness[0]


def test_a_gap_that_the_smallest_run_has_too_is_named():
    result = coverage(Pipeline(size=5, drop_last=True), run(), coverage="exact")
    assert result.only("missing-samples", "1 of the 5").witness == ["never delivered: 4"]


def test_a_stream_that_every_worker_reads_whole_is_one_finding_in_every_run_that_shows_it():
    runs = run(1, 2), run(1, 2, attempt=1), run(1, 3), run(1, 4, start="spawn")
    result = coverage(Pipeline(everything, stream=True), run(), run(1, 1), *runs)
    fact = result.only("shard-overlap", "12 deliveries are repeats.")
    assert fact.witness == [
        f"sample id={n} came from rank 0 worker 0 (batch {n // 2 * 2}), rank 0 worker 1 (batch {n // 2 * 2 + 1})"
        for n in range(3)
    ]
    assert (fact.cause, result.shown_by) == ("stream-over-workers", set(runs))


def test_an_overlap_under_spawn_alone_is_found():
    pipeline = Pipeline(lambda at, values: values if at.start == "spawn" else dealt(at, values), stream=True)
    assert coverage(pipeline, run(), run(1, 2, start="spawn")).shown_by == {run(1, 2, start="spawn")}


@pytest.mark.parametrize(
    ("layout", "scenario", "cause"),
    [
        ({"stream": True}, run(2), "stream-over-ranks"),
        ({"stream": True}, run(1, 1), ""),
        ({}, run(1, 2), ""),
        ({"visible": False, "keyed": True, "built": {"kind": "sampler"}}, run(2), "sampler-over-ranks"),
        ({"visible": False, "keyed": True}, run(2), ""),
    ],
)
def test_the_cause_of_an_overlap_picks_the_fix(layout, scenario, cause):
    pipeline = Pipeline(lambda at, values: values * (1 + bool(at.workers)), **layout)
    assert coverage(pipeline, run(), scenario, ranks=(1, 2)).only("shard-overlap").cause == cause


@pytest.mark.parametrize(("good", "bad"), [("same", "per-rank"), ("per-rank", "same")])
def test_a_fault_that_needs_one_seeding_warns_unless_the_user_chose_it(good, bad):
    pipeline = Pipeline(shuffle=lambda at: at.rank * (at.seeding == bad))
    result = coverage(pipeline, run(), run(2, seeding=bad), seeding=None)
    assert result.only("shard-overlap", severity="warning").circumstance == f"needs-{good}-seeding"
    assert result.shown_by == {run(2, seeding=bad)}
    coverage(pipeline, run(), run(2, seeding=bad), seeding=bad).only("shard-overlap")
    coverage(Pipeline(shuffle=lambda at: at.rank), seeding=None).only("shard-overlap")


@pytest.mark.parametrize(
    ("layout", "length"),
    [
        ({}, {}),
        ({"visible": False}, {}),
        ({}, {"max_batches": 2}),
        ({"visible": False}, {"max_batches": 2}),
        ({}, {"max_batches": 2, "sweep": True}),
    ],
)
def test_a_single_gpu_pipeline_is_told_from_a_sharded_one(layout, length):
    runs = run(**length), run(2, **length)
    assert "single-GPU" in coverage(Pipeline(everything, **layout), *runs).why_unchecked(*NAMES)
    assert "single-GPU" in coverage(Pipeline(everything, **layout), *runs).why_unchecked("uneven-ranks")
    assert "single-GPU" not in str(coverage(Pipeline(**layout), *runs).verdict.checks)


def test_every_rank_with_all_the_data_fails_once_ranks_are_asked_for():
    coverage(Pipeline(everything), ranks=(1, 2)).only("shard-overlap")
    fact = coverage(Pipeline(everything), run(2)).only("shard-overlap")
    assert fact.message == "Rank 0 and rank 1 deliver the very same samples."


def test_the_workers_of_a_single_gpu_pipeline_are_still_checked():
    coverage(Pipeline(everything, stream=True), run(), run(2), run(1, 2)).only("shard-overlap")


@pytest.mark.parametrize(("size", "single"), [(10, True), (8, False)])
def test_a_single_gpu_stream_may_drop_a_partial_batch_for_each_worker(size, single):
    shares = {None: ALL, 0: ALL[:6], 1: ALL[6:size]}
    pipeline = Pipeline(lambda at, values: shares[at.worker], stream=True, drop_last=True)
    assert ("single-GPU" in str(coverage(pipeline, run(), run(2, 2)).verdict.checks)) == single


@recorded_and_swept
@pytest.mark.parametrize(
    "draws",
    [lambda epoch: [0, 0, 1, 5, 5, 5, 7, 2, 2, 9, 0, 1], lambda epoch: ALL[:8], lambda epoch: ALL[epoch * 2 :][:11]],
    ids=["replacement", "a subset", "a window that moves"],
)
def test_a_smallest_run_that_is_irregular_by_design_means_any(draws, length):
    pipeline = Pipeline(lambda at, values: dealt(at, draws(at.epoch)))
    result = coverage(pipeline, run(epochs=2, **length), run(2, epochs=2, **length))
    assert result.passed(*NAMES)
    assert "judged as `any`" in result.notes


@recorded_and_swept
@pytest.mark.parametrize(("new", "irregular"), [(1, False), (2, True)])
def test_a_batch_of_new_keys_in_the_next_epoch_means_any(new, irregular, length):
    pipeline = Pipeline(lambda at, values: [value + new * at.epoch for value in values], keyed=True, stream=True)
    assert ("`any`" in coverage(pipeline, run(epochs=2, **length)).notes) == irregular


@recorded_and_swept
def test_ranks_that_overlap_fail_even_in_the_smallest_run(length):
    coverage(Pipeline(by_rank(ALL[:8], ALL[4:])), run(2, **length)).only("shard-overlap")


@recorded_and_swept
@pytest.mark.parametrize(("kept", "found"), [(10, {}), (11, {"missing-samples": "error"})])
def test_a_sampler_may_keep_to_a_part_of_the_dataset_but_a_lost_tail_is_not_exact(kept, found, length):
    assert coverage(Pipeline(lambda at, values: values[:kept]), run(**length), coverage="exact").found == found


@pytest.mark.parametrize(("distinct", "copies"), [(3, False), (4, True)])
def test_ranks_that_agree_in_very_few_samples_may_do_so_by_chance(distinct, copies):
    share = (ALL[:distinct] * 4)[:8]
    assert bool(coverage(Pipeline(by_rank(share, share)), coverage="any", ranks=(2,)).found) == copies


def test_workers_that_copy_each_other_fail_under_any_policy():
    fact = coverage(Pipeline(everything, stream=True), run(), run(1, 2), coverage="any").only("shard-overlap")
    assert fact.message == "Rank 0 worker 0 and rank 0 worker 1 deliver the very same samples."


@pytest.mark.parametrize("policy", ["auto", "any"])
def test_equal_samples_are_a_multiset(policy):
    pairs = Pipeline(stream=True, fields=lambda at, value: {"word": value // 2})
    assert coverage(pairs, coverage=policy).passed(*NAMES)


def test_too_many_of_an_equal_sample_are_repeats():
    words = Pipeline(by_rank(ALL[::2], ALL[::2]), stream=True, fields=lambda at, value: {"": ["yes", "no"][value % 2]})
    assert "sample yes came from" in coverage(words).only("shard-overlap", "6 deliveries").witness[0]


def test_a_shuffle_that_always_drops_the_same_tail_warns():
    def cut_first(at, values):
        return dealt(at, shuffled(values[: 10 if at.ranks > 1 else 12], at.epoch))

    runs = run(epochs=2), run(2, epochs=2)
    fact = coverage(Pipeline(cut_first), *runs).only("missing-samples", "drops the same 2 samples", "warning")
    assert (fact.witness, fact.runs[0].scenario.epochs) == (["never delivered: 10, 11"], 6)
    assert coverage(Pipeline(cut_first), runs[0], runs[1].but(attempt=1)).found == {}


@pytest.mark.parametrize(
    "order",
    [
        lambda at: ALL[:10],
        lambda at: shuffled(ALL, at.epoch)[:10],
        lambda at: shuffled(ALL[at.epoch // 5 :][:10], at.epoch),
    ],
    ids=["unshuffled", "shuffled first", "the same by chance"],
)
def test_other_dropped_tails_pass(order):
    pipeline = Pipeline(lambda at, values: dealt(at, order(at) if at.ranks > 1 else values))
    assert coverage(pipeline, run(epochs=2), run(2, epochs=2)).passed(*NAMES)


def test_an_iterator_that_is_used_up_fails():
    result = coverage(Pipeline(lambda at, values: values * (at.epoch == 0), stream=True), run(epochs=2))
    assert result.only("missing-samples", "Epoch 1 delivers nothing, though the first one did").cause == "used-up"


def test_sized_data_that_yields_nothing_fails_and_unsized_data_is_not_checked():
    coverage(Pipeline(lambda at, values: []), run()).only("missing-samples", "has length 12, yet nothing")
    opaque = Pipeline(lambda at, values: [], visible=False, length=lambda at, batches: 3)
    assert "missing-samples" in coverage(opaque, run()).found
    unsized = coverage(Pipeline(lambda at, values: [], stream=True), run())
    assert unsized.why_unchecked(*NAMES) == "the smallest scenario delivered nothing"


@pytest.mark.parametrize(("size", "excused"), [(1, False), (2, True), (3, True), (4, False)])
def test_drop_last_may_leave_no_batch_for_each_rank(size, excused):
    assert bool(coverage(Pipeline(lambda at, values: [], size=size, drop_last=True), run(2)).found) != excused


@recorded_and_swept
@pytest.mark.parametrize(("drawn", "idle"), [(ALL[:10] * 2, True), ((ALL[:10] * 2)[1:], False), ([0, 10] * 10, False)])
def test_a_member_that_is_due_ten_samples_must_contribute(drawn, idle, length):
    mixture = Pipeline(lambda at, values: drawn, size=20, loader=lambda at: {"members": [[0, 0, 10], [1, 10, 20]]})
    result = coverage(mixture, run(**length))
    if idle:
        fact = result.only("missing-samples", "Member 1 of the ConcatDataset never contributes")
        assert length or fact.witness == ["never delivered: 10 to 19"]
    else:
        assert result.passed(*NAMES)


def test_a_loop_that_ran_no_epoch_is_no_reference():
    result = judged("coverage", Pipeline().run(run(epochs=0)), Pipeline().run(run(2)))
    assert result.why_unchecked(*NAMES) == "the loop ran no epoch"


@pytest.mark.parametrize(("share", "single"), [(9, True), (8, False)])
def test_opaque_ranks_with_three_quarters_of_the_volume_each_have_everything(share, single):
    result = coverage(Pipeline(by_rank(ALL[:share], ALL[:share]), visible=False))
    assert ("single-GPU" in result.why_unchecked(*NAMES)) == single


def test_a_smallest_run_on_several_ranks_is_held_against_the_dataset_unless_each_has_a_subset():
    shares = by_rank(ALL[:5], ALL[5:10])
    coverage(Pipeline(shares), run(2), coverage="exact").only("missing-samples")
    assert coverage(Pipeline(shares, loader=lambda at: {"size": 11}), run(2), coverage="exact").passed(*NAMES)
    coverage(Pipeline(lambda at, values: ALL[:10], loader=lambda at: {"size": 11}), run(), coverage="exact").only(
        NAMES[1]
    )


def test_a_gap_is_not_given_names_from_beyond_a_subset():
    shares = by_rank([20, 21], [22, 23])
    subset = Pipeline(lambda at, values: shares(at, values[20:28]), size=40, loader=lambda at: {"size": 9})
    assert coverage(subset).only("missing-samples").witness == ["never delivered: 24, 25, 26, 27"]


def test_a_member_is_not_idle_for_being_beyond_a_prefix():
    mixture = Pipeline(size=60, loader=lambda at: {"members": [[0, 0, 30], [1, 30, 60]]})
    assert coverage(mixture, run(max_batches=12)).found == {}


def test_a_member_is_idle_even_if_the_next_one_contributes_its_first_sample():
    mixture = Pipeline(lambda at, values: [10] * 20, size=20, loader=lambda at: {"members": [[0, 0, 10], [1, 10, 20]]})
    coverage(mixture, run()).only("missing-samples", "Member 0")


def test_a_run_may_have_more_epochs_than_the_smallest():
    assert coverage(Pipeline(), run(), run(2, epochs=3)).passed(*NAMES)
    counted = Pipeline(stream=True, noise=FRESH_NOISE, fields=lambda at, value: {})
    assert coverage(counted, run(epochs=2), run(2, epochs=3)).passed(*NAMES)


def test_each_epoch_has_the_tail_of_its_own_loader():
    def dropping(epoch):
        pipeline = Pipeline(by_rank(ALL[:4], ALL[4:8]), loader=lambda at: {"batch_size": 2 + (at.epoch != epoch)})
        return coverage(pipeline, run(epochs=2), run(2, epochs=2))

    for epoch in (0, 1):
        dropping(epoch).only("missing-samples", f"Epoch {epoch} never delivers 4")


@pytest.mark.parametrize(("surplus", "copies"), [(3, False), (4, True)])
def test_ranks_may_agree_while_together_they_give_the_smallest_runs_multiset(surplus, copies):
    usual = [*ALL[:6], *ALL[surplus:6]]
    pipeline = Pipeline(lambda at, values: usual if at.ranks == 1 else ALL[:6], stream=True)
    assert bool(coverage(pipeline, coverage="any", ranks=(1, 2)).found) == copies


def test_a_repeat_is_not_excused_by_drop_last_where_samples_have_names():
    pipeline = Pipeline(by_rank(ALL[:6], [0, *ALL[7:]]), stream=True, drop_last=True)
    coverage(pipeline, coverage="dropped").only("shard-overlap")


def test_members_cannot_be_judged_from_samples_without_an_index():
    mixture = Pipeline(size=20, stream=True, loader=lambda at: {"parts": [20], "members": [[0, 0, 10], [1, 10, 20]]})
    assert coverage(mixture, run()).passed(*NAMES)


# What identifies a sample


@pytest.mark.parametrize(
    ("size", "batch", "drop_last", "changed", "stable"),
    [
        (24, 4, False, 3, True),
        (24, 4, False, 4, False),
        (8, 4, False, 2, True),
        (8, 4, False, 3, False),
        (8, 4, True, 3, True),
        (8, 4, True, 4, False),
    ],
)
def test_a_field_is_stable_if_it_recurs_up_to_a_tail(size, batch, drop_last, changed, stable):
    def fields(at, value):
        return {"id": (value, at.epoch * (value < changed))}

    pipeline = Pipeline(stream=True, size=size, batch=batch, drop_last=drop_last, fields=fields)
    assert ("only counts" not in coverage(pipeline, run(epochs=2)).notes) == stable


@pytest.mark.parametrize(("batch", "strangers", "kept"), [(2, 1, True), (2, 2, False), (12, 6, True), (12, 7, False)])
def test_a_field_is_left_out_once_it_has_a_tail_of_new_values(batch, strangers, kept):
    def fields(at, value):
        return {"id": value, "x": value + 100 * (at.ranks > 1 and value < strangers)}

    result = coverage(Pipeline(by_rank(*MIXED_UP), stream=True, batch=batch, fields=fields), coverage="exact")
    assert ("(id=0, x=0)" in result.verdict.findings[0].fact.witness[-1]) == kept


def test_ranks_with_random_samples_may_each_number_a_share_of_their_own():
    own_shares = Pipeline(everything, noise=FRESH_NOISE, fields=lambda at, value: {})
    result = coverage(own_shares, run(2, epochs=2))
    assert (result.passed(*NAMES), "only counts" in result.notes) == (True, True)
    own_shares.share = by_rank(ALL[:8], ALL[4:])
    coverage(own_shares, run(2, epochs=2)).only("shard-overlap")


def test_indices_into_two_datasets_of_one_rank_do_not_name_samples():
    both = Pipeline(lambda at, values: values * 2, fields=lambda at, value: {"id": value}).run(run())
    both.events.append(events.Loader(dataset=1, size=12, parts=[12], time=10**6))
    result = judged("coverage", both, coverage="exact")
    assert result.passed(*NAMES)


def test_batches_with_no_sample_boundaries_need_a_key():
    broken = by_rank(*MIXED_UP)
    assert "pass key=" in coverage(Pipeline(broken, visible=False)).why_unchecked(*NAMES)
    coverage(Pipeline(broken, visible=False, keyed=True)).only("shard-overlap")


def test_single_values_are_their_own_samples_but_a_single_record_may_be_a_batch():
    def iterable(path):
        return Pipeline(by_rank(*MIXED_UP), visible=False, batch=1, fields=lambda at, value: {path: value})

    assert coverage(iterable("")).only("shard-overlap").witness[1] == "never delivered: 11"
    assert "pass key=" in coverage(iterable("id")).why_unchecked(*NAMES)


def test_a_torch_without_the_hooks_is_not_checked():
    assert coverage(Pipeline(extra=lambda at: [events.Unobservable("no hook")])).why_unchecked(*NAMES) == "no hook"


@pytest.mark.parametrize(("volume", "judgeable"), [(74, False), (75, True), (134, True), (135, False)])
def test_a_wrapper_is_seen_through_while_it_keeps_the_same_volume_per_sample(volume, judgeable):
    result = coverage(Pipeline(by_rank(*MIXED_UP), volume=lambda at: 100 if at.ranks == 1 else volume))
    assert result.only("shard-overlap") if judgeable else "pass key=" in result.why_unchecked(*NAMES)


def test_a_wrapper_around_two_datasets_needs_a_key():
    pipeline = Pipeline(volume=lambda at: 1)
    both = pipeline.run(run())
    both.events.append(events.Loader(dataset=1, time=10**6))
    assert "pass key=" in judged("coverage", both).why_unchecked(*NAMES)


@pytest.mark.parametrize("parts", [lambda at: [12 // at.ranks], lambda at: [12]], ids=["shorter", "equally long"])
def test_ranks_that_each_number_their_own_share_are_judged_by_content(parts):
    def pipeline(offset):
        return Pipeline(
            lambda at, values: values[: 12 // at.ranks],
            fields=lambda at, value: {"id": value + offset * at.rank},
            loader=lambda at: {"parts": parts(at)},
        )

    assert coverage(pipeline(6)).passed(*NAMES)
    assert coverage(pipeline(5)).only("shard-overlap").witness[1] == "never delivered: id=11"


def test_random_fields_are_left_out_of_a_samples_identity():
    runs = run(epochs=2), run(2, epochs=2)
    result = coverage(Pipeline(stream=True, noise=FRESH_NOISE), *runs)
    assert (result.passed(*NAMES), result.notes) == (True, "")
    coverage(Pipeline(by_rank(*MIXED_UP), stream=True, noise=FRESH_NOISE), *runs).only("shard-overlap")


def test_a_field_that_names_the_reader_is_left_out_too():
    def tagged(at, value):
        return {"id": value, "reader": (at.rank, at.worker)}

    assert coverage(Pipeline(stream=True, fields=tagged), run(), run(1, 2)).passed(*NAMES)
    broken = coverage(Pipeline(by_rank(*MIXED_UP), stream=True, fields=tagged))
    assert broken.only("shard-overlap").witness[0].startswith("sample (id=5, reader=(0, None)) came from")


def test_a_long_sample_is_cut_short_in_a_witness():
    def named(length):
        pipeline = Pipeline(
            by_rank(*MIXED_UP), stream=True, fields=lambda at, value: {"0": str(value).ljust(length, "_")}
        )
        return coverage(pipeline).only("shard-overlap").witness[1].removeprefix("never delivered: ")

    assert (named(60), named(61)) == ("11" + "_" * 58, f"(11{'_' * 58}...)")


@recorded_and_swept
@pytest.mark.parametrize(
    ("shares", "found"),
    [
        ((ALL[:6], ALL[:6]), {}),
        ((ALL[:8], ALL[4:]), {"shard-overlap": "error"}),
        ((ALL[:4],) * 2, {"missing-samples": "error"}),
    ],
)
def test_with_no_stable_field_only_counts_are_compared(shares, found, length):
    pipeline = Pipeline(by_rank(*shares), stream=True, noise=FRESH_NOISE, fields=lambda at, value: {})
    result = coverage(pipeline, run(epochs=2, **length), run(2, epochs=2, **length))
    assert result.found == found
    assert "only counts were compared" in result.notes
    for each in result.verdict.findings:
        assert each.fact.witness == (() if length else [f"rank 0 gave {len(shares[0])}, rank 1 gave {len(shares[1])}"])


@pytest.mark.parametrize(("labels", "by_count"), [(5, True), (6, False)])
def test_a_few_labels_beside_noise_do_not_identify_samples(labels, by_count):
    pipeline = Pipeline(stream=True, noise=FRESH_NOISE, fields=lambda at, value: {"label": value % labels})
    assert ("only counts" in coverage(pipeline, run(epochs=2)).notes) == by_count


@recorded_and_swept
@pytest.mark.parametrize(("surplus", "found"), [(1, {}), (2, {"shard-overlap": "error"})])
def test_what_the_smallest_run_dropped_may_turn_up_in_a_count(surplus, found, length):
    pipeline = Pipeline(
        by_rank(ALL[:6], range(6 + surplus)), stream=True, noise=FRESH_NOISE, fields=lambda at, value: {}
    )
    pipeline.loader = lambda at: {"drop_last": True}
    runs = run(epochs=2, **length), run(2, epochs=2, **length)
    assert coverage(pipeline, *runs, coverage="dropped", allow=("uneven-ranks",)).found == found


def test_a_stream_of_whole_batches_may_cut_the_same_volume_into_more_of_them():
    pipeline = Pipeline(everything, stream=True, noise=FRESH_NOISE, fields=lambda at, value: {})
    runs = [pipeline.run(run(1, workers, epochs=2)) for workers in (0, 2)]
    judged("coverage", *runs).only("shard-overlap")
    for batch in runs[0].of(events.Batch):
        batch.volume *= 2
    assert judged("coverage", *runs).passed(*NAMES)


def test_an_overlap_under_spawn_is_an_error_beside_one_that_seeding_cures():
    def share(at, values):
        return values[:6] if at.start == "spawn" else dealt(at, shuffled(values, at.rank * (at.seeding == "per-rank")))

    runs = run(), run(2), run(2, 1), run(2, seeding="per-rank"), run(2, 1, start="spawn")
    assert checked("coverage", Pipeline(share), *runs).found == {"shard-overlap": "error"}
