"""Each epoch must deliver the data as the policy says."""

import random

import pytest
from simulator import (
    Noise,
    Pipeline,
    by_rank,
    changed,
    checked,
    dealt,
    judged,
    run,
    scenarios_of,
    shuffled,
    trace,
    whole,
)

from repro_loader.history import events

NAMES = ("shard-overlap", "missing-samples")
POLICIES = ("auto", "exact", "padded", "dropped", "any")
ALL = list(range(12))
MIXED_UP = (ALL[:6], ALL[5:11])
FRESH_NOISE = [Noise(lambda at, value: (at.rank, at.worker, at.epoch, at.step))]

# A long epoch is read on past the detail, or its indices are only listed. The verdict must be the same.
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
    assert (scenarios_of(fact), result.shown_by) == ([run(2), run()], {run(2)})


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
    assert ("get_worker_info" in fact.fix, result.shown_by) == (True, set(runs))


def test_an_overlap_under_spawn_alone_is_found():
    pipeline = Pipeline(lambda at, values: values if at.start == "spawn" else dealt(at, values), stream=True)
    assert coverage(pipeline, run(), run(1, 2, start="spawn")).shown_by == {run(1, 2, start="spawn")}


@pytest.mark.parametrize(
    ("layout", "scenario", "cause"),
    [
        ({"stream": True}, run(2), "this rank's share"),
        ({"stream": True}, run(1, 1), ""),
        ({}, run(1, 2), ""),
        ({"visible": False, "keyed": True, "built": {"kind": "sampler"}}, run(2), "Use a DistributedSampler"),
        ({"visible": False, "keyed": True}, run(2), "this rank's share"),
        ({}, run(2, mixed_hash_seeds=True), "Sort a set"),
    ],
)
def test_the_cause_of_an_overlap_picks_the_fix(layout, scenario, cause):
    pipeline = Pipeline(lambda at, values: values * (1 + bool(at.workers)), **layout)
    fix = coverage(pipeline, run(), scenario, ranks=(1, 2)).only("shard-overlap").fix
    assert cause in fix if cause else not fix


@pytest.mark.parametrize(("good", "bad"), [("same", "per-rank"), ("per-rank", "same")])
def test_a_fault_that_needs_one_seeding_warns_unless_the_user_chose_it(good, bad):
    pipeline = Pipeline(shuffle=lambda at: at.rank * (at.seeding == bad))
    result = coverage(pipeline, run(), run(2, seeding=bad), seeding=None)
    assert f'seeding="{good}"' in result.only("shard-overlap", severity="warning").circumstance.remark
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
    assert "12 deliveries are repeats" in fact.message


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
    [lambda epoch: [0, 0, 1, 5, 5, 5, 7, 2, 2, 9, 0, 1], lambda epoch: ALL[epoch * 4 :][:8]],
    ids=["replacement", "a window that moves"],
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
@pytest.mark.parametrize("policy", ["exact", "padded", "dropped"])
def test_any_policy_but_auto_is_held_against_the_datasets_length(policy, length):
    half = Pipeline(lambda at, values: values[:6])
    coverage(half, run(**length), coverage=policy).only("missing-samples", "6 of the 12")
    assert coverage(half, run(**length)).found == {}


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
    assert coverage(Pipeline(cut_first), runs[0], changed(runs[1], attempt=1)).found == {}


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
    result = coverage(Pipeline(lambda at, values: dealt(at, values) * (at.epoch == 0), stream=True), run(epochs=2))
    assert "runs only once" in result.only("missing-samples", "Epoch 1 delivers nothing, though the first one did").fix


@recorded_and_swept
@pytest.mark.parametrize(("drawn", "idle"), [(ALL[:10] * 2, True), ((ALL[:10] * 2)[1:], False), ([0, 10] * 10, False)])
def test_a_member_that_is_due_ten_samples_must_contribute(drawn, idle, length):
    mixture = Pipeline(lambda at, values: drawn, size=20, loader=lambda at: {"members": [[0, 0, 10], [1, 10, 20]]})
    result = coverage(mixture, run(**length))
    if idle:
        fact = result.only("missing-samples", "Member 1 of the ConcatDataset never contributes")
        assert length or fact.witness == ["never delivered: 10 to 19"]
    else:
        assert result.found == {}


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
    assert coverage(counted, run(epochs=2), run(2, epochs=3)).found == {}


def test_a_repeat_is_not_excused_by_drop_last_where_samples_have_names():
    pipeline = Pipeline(by_rank(ALL[:6], [0, *ALL[7:]]), stream=True, drop_last=True)
    coverage(pipeline, coverage="dropped").only("shard-overlap")


def test_members_cannot_be_judged_from_samples_without_an_index():
    mixture = Pipeline(size=20, stream=True, loader=lambda at: {"parts": [20], "members": [[0, 0, 10], [1, 10, 20]]})
    assert coverage(mixture, run(), run(1, 2)).passed(*NAMES)


# What identifies a sample


def test_ranks_with_random_samples_may_each_number_a_share_of_their_own():
    own_shares = Pipeline(lambda at, values: values[: 12 // at.ranks], noise=FRESH_NOISE, fields=lambda at, value: {})
    own_shares.loader = lambda at: {"size": 12 // at.ranks, "parts": [12 // at.ranks]}
    result = coverage(own_shares, run(2, epochs=2))
    assert (result.found, "only counts" in result.notes) == ({}, True)


def test_random_samples_with_no_sampler_overlap_where_only_two_ranks_were_asked_for():
    pipeline = Pipeline(everything, noise=FRESH_NOISE, fields=lambda at, value: {})
    coverage(pipeline, run(2, epochs=2), ranks=(2,)).only("shard-overlap", "12 deliveries are repeats")


def test_batches_with_no_sample_boundaries_need_a_key():
    broken = by_rank(*MIXED_UP)
    assert "pass key=" in coverage(Pipeline(broken, visible=False)).why_unchecked(*NAMES)
    coverage(Pipeline(broken, visible=False, keyed=True)).only("shard-overlap")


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
    assert (result.passed(*NAMES), result.notes) == (True, "Samples are told apart by their field 'id'.")
    coverage(Pipeline(by_rank(*MIXED_UP), stream=True, noise=FRESH_NOISE), *runs).only("shard-overlap")


def test_a_field_that_names_the_reader_is_left_out_too():
    def tagged(at, value):
        return {"id": value, "reader": (at.rank, at.worker)}

    assert coverage(Pipeline(stream=True, fields=tagged), run(), run(1, 2)).passed(*NAMES)
    broken = coverage(Pipeline(by_rank(*MIXED_UP), stream=True, fields=tagged))
    assert broken.only("shard-overlap").witness[0].startswith("sample id=5 came from")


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
        assert each.fact.witness == [f"rank 0 gave {len(shares[0])}, rank 1 gave {len(shares[1])}"]
    assert found or "equal counts prove nothing" in result.why_unchecked(*NAMES)


@recorded_and_swept
@pytest.mark.parametrize(("surplus", "found"), [(1, {}), (2, {"shard-overlap": "error"})])
def test_what_the_smallest_run_dropped_may_turn_up_in_a_count(surplus, found, length):
    pipeline = Pipeline(
        by_rank(ALL[:6], range(6 + surplus)), stream=True, noise=FRESH_NOISE, fields=lambda at, value: {}
    )
    pipeline.loader = lambda at: {"drop_last": True}
    runs = run(epochs=2, **length), run(2, epochs=2, **length)
    assert coverage(pipeline, *runs, coverage="dropped", allow=("uneven-ranks",)).found == found


def test_an_overlap_under_spawn_is_an_error_beside_one_that_seeding_cures():
    def share(at, values):
        return values[:6] if at.start == "spawn" else dealt(at, shuffled(values, at.rank * (at.seeding == "per-rank")))

    runs = run(), run(2), run(2, 1), run(2, seeding="per-rank"), run(2, 1, start="spawn")
    assert checked("coverage", Pipeline(share), *runs).found == {"shard-overlap": "error"}


def test_a_pipeline_that_delivers_nothing_fails_unless_its_size_was_drawn():
    coverage(Pipeline(lambda at, values: []), run()).only("missing-samples", "has length 12, yet nothing")
    empty = Pipeline(lambda at, values: [], stream=True)
    coverage(empty, run()).only("missing-samples", "Nothing is delivered")
    assert coverage(empty, run(fuzzing=True)).why_unchecked(*NAMES) == "the smallest scenario delivered nothing"


def test_drop_last_may_leave_no_batch_for_each_of_several_ranks():
    assert coverage(Pipeline(size=2, drop_last=True)).passed(*NAMES)


def test_with_one_rank_count_alone_the_dataset_or_a_single_reader_says_what_is_missing():
    shares = by_rank(ALL[:5], ALL[5:10])
    coverage(Pipeline(shares), run(2), coverage="exact").only("missing-samples")
    stream = Pipeline(shares, stream=True)
    fact = coverage(stream, run(2), coverage="exact").only("missing-samples", "2 of the 12")
    assert scenarios_of(fact) == [run(2), run(control=True)]
    assert "nothing shows what all the data is" in judged("coverage", stream.run(run(2))).why_unchecked(
        "missing-samples"
    )


@recorded_and_swept
def test_a_subset_that_is_the_same_in_every_epoch_is_all_the_data(length):
    def subset(seed):
        return Pipeline(lambda at, values: dealt(at, shuffled(values[:16], (at.epoch, seed(at)))), size=40)

    runs = run(epochs=2, **length), run(2, epochs=2, **length)
    result = coverage(subset(lambda at: 0), *runs)
    assert result.passed(*NAMES)
    assert "on the 16 of the dataset's 40 samples" in result.verdict.checks["missing-samples"].part
    coverage(subset(lambda at: at.rank), *runs).only("shard-overlap")


@pytest.mark.parametrize(("draw", "overlap"), [("choices", "passed"), ("sample", "not-checked")])
def test_ranks_that_each_draw_for_themselves_prove_no_coverage(draw, overlap):
    def drawn(at, values):
        return getattr(random.Random(f"{at.rank}/{at.epoch}"), draw)(values, k=24 // at.ranks)

    runs = run(epochs=2), run(2, epochs=2)
    result = coverage(Pipeline(drawn, size=40), *runs)
    assert (result.found, result.status("shard-overlap")) == ({}, overlap)
    assert "drawn at random" in result.why_unchecked("missing-samples")
    assert coverage(Pipeline(drawn, size=40), *runs, coverage="any").passed(*NAMES)


def padded_buckets(seed=lambda at: 0, kept=lambda at: 4, offset=lambda at: 0, padding=lambda at: 1, **layout):
    """Each of four buckets of 15 samples is shuffled, and padded to whole batches on all ranks."""

    def share(at, values):
        buckets = [shuffled(values[15 * number :][:15], (at.epoch, number, seed(at))) for number in range(kept(at))]
        return [offset(at) + value for bucket in buckets for value in dealt(at, bucket + bucket[: padding(at)])]

    return Pipeline(share, size=60, **layout)


@recorded_and_swept
def test_buckets_that_are_each_padded_still_owe_every_sample(length):
    runs = run(epochs=2, **length), run(2, epochs=2, **length)
    result = coverage(padded_buckets(), *runs)
    assert (result.passed(*NAMES), "as much padding was allowed" in result.notes) == (True, True)
    coverage(padded_buckets(seed=lambda at: at.rank), *runs).only("shard-overlap", "and 16 never come")
    coverage(padded_buckets(kept=lambda at: 5 - at.ranks), *runs).only("missing-samples", "15 of the 60 samples.")
    assert coverage(padded_buckets(seed=lambda at: at.rank), *runs, coverage="any").passed(*NAMES)


def test_more_ranks_may_need_more_padding():
    pipeline = padded_buckets(padding=lambda at: 1 if at.ranks == 1 else 3)
    assert coverage(pipeline, run(epochs=2), run(2, epochs=2)).passed(*NAMES)


def test_some_repeats_in_the_smallest_run_do_not_excuse_any_number():
    pipeline = padded_buckets(padding=lambda at: 1 if at.ranks == 1 else 13)
    coverage(pipeline, run(epochs=2), run(2, epochs=2)).only("shard-overlap", "52 deliveries are repeats")


def test_an_epoch_that_grows_is_not_taken_for_draws():
    def curriculum(seed):
        return Pipeline(lambda at, values: dealt(at, shuffled(values[: 24 * (at.epoch + 1)], seed(at))), size=96)

    runs = run(epochs=2), run(2, epochs=2)
    assert coverage(curriculum(lambda at: at.epoch), *runs).passed(*NAMES)
    coverage(curriculum(lambda at: at.rank), *runs).only("shard-overlap")


@pytest.mark.parametrize("length", [{}, {"max_batches": 12}])
def test_a_pipeline_that_follows_the_rank_is_not_taken_for_a_single_gpu_one(length):
    pipeline = Pipeline(everything, size=48, shuffle=lambda at: at.rank)
    result = coverage(pipeline, run(**length), run(2, **length))
    assert result.found or "single-GPU" not in result.why_unchecked("shard-overlap")
    assert length or result.only("shard-overlap")


def test_copies_of_a_pipeline_that_never_repeats_are_still_single_gpu_ones():
    pipeline = Pipeline(everything, shuffle=lambda at: (at.rank, at.ranks, at.attempt))
    assert "single-GPU" in coverage(pipeline).why_unchecked(*NAMES)


@pytest.mark.parametrize("length", [{}, {"max_batches": 20}])
def test_data_that_holds_each_sample_twice_may_give_two_ranks_the_same(length):
    twice = Pipeline(stream=True, size=200, fields=lambda at, value: {"text": value // 2})
    assert coverage(twice, run(**length), run(2, **length), ranks=(1, 2)).found == {}


def test_padded_buckets_of_other_samples_prove_no_coverage():
    pipeline = padded_buckets(offset=lambda at: 100 * at.rank, keyed=True, stream=True)
    assert "other samples" in coverage(pipeline, run(epochs=2), run(2, epochs=2)).why_unchecked("missing-samples")


def test_ranks_that_deliver_the_very_same_padded_buckets_are_copies():
    copies = Pipeline(lambda at, values: shuffled(values, at.epoch) + values[:4], size=60)
    coverage(copies, run(epochs=2), run(2, epochs=2), ranks=(1, 2)).only("shard-overlap", "are repeats")


def test_draws_that_reach_every_sample_by_their_number_owe_none():
    def drawn(at, values):
        return random.Random(f"{at.rank}/{at.epoch}").choices(values, k=200 if at.ranks == 1 else 4)

    result = coverage(Pipeline(drawn), run(epochs=2), run(2, epochs=2))
    assert (result.found, "judged as `any`" in result.notes) == ({}, True)


def test_ranks_that_draw_the_very_same_samples_are_copies():
    copies = Pipeline(lambda at, values: random.Random(at.epoch).choices(values, k=24 // at.ranks), size=40)
    coverage(copies).only("shard-overlap", "Rank 0 and rank 1 deliver the very same samples")


def test_a_stream_that_keeps_a_random_part_is_not_held_to_one_length():
    def thinned(at, values):
        generator = random.Random(repr((at.worker, at.generator)))
        return [value for value in dealt(at, values) if generator.random() < 0.5]

    result = coverage(
        Pipeline(thinned, stream=True, size=400, noise=[FRESH_NOISE[0]._replace(used=False)]), run(), run(1, 2)
    )
    assert result.found == {}
    assert "passed" not in [result.status(name) for name in NAMES]


def test_a_count_that_another_seed_changes_is_no_fault():
    def some(at, values):
        return values[: 12 if at.generator else 30 // at.ranks**2]

    pipeline = Pipeline(some, stream=True, size=40, noise=FRESH_NOISE, fields=lambda at, value: {})
    assert coverage(pipeline, run(epochs=2), run(2, epochs=2)).found == {}


def test_what_drop_last_takes_from_a_stream_cannot_be_seen_to_be_exact():
    result = coverage(Pipeline(stream=True, size=13, drop_last=True), run(), coverage="exact")
    assert "drop_last" in result.why_unchecked("missing-samples")


def test_ranks_with_data_of_their_own_are_not_held_to_the_smallest_runs():
    def own(first):
        return Pipeline(everything, stream=True, fields=lambda at, value: {"id": value + 100 * (at.rank + first(at))})

    assert coverage(own(lambda at: 0)).passed(*NAMES)
    assert "other samples" in coverage(own(lambda at: at.ranks * 2)).why_unchecked("missing-samples")


def test_a_loop_that_counts_steps_may_go_through_its_share_again():
    def loop(share):
        return Pipeline(lambda at, values: (share(at, values) * at.ranks)[:12], built={"kind": "loop"})

    assert coverage(loop(dealt), ranks=(1, 2)).passed(*NAMES)
    coverage(loop(lambda at, values: values[:: at.ranks]), ranks=(1, 2)).only("shard-overlap", "In the first pass")


def test_an_iterator_owes_no_second_epoch():
    once = Pipeline(lambda at, values: dealt(at, values) * (at.epoch == 0), stream=True, built={"single_use": True})
    assert coverage(once, run(epochs=2), run(2, epochs=2)).passed(*NAMES)


def test_a_count_that_was_asked_for_and_refused_leaves_coverage_unchecked():
    runs = Pipeline().run(run()), Pipeline().run(run(2)), trace([events.Failure("build", "no", kind="skip")], run(3))
    assert judged("coverage", *runs).passed(*NAMES)
    assert judged("coverage", *runs, ranks=(1, 2, 3)).why_unchecked(*NAMES) == "it did not run with 3 ranks"
    assert judged("coverage", runs[0], runs[2]).why_unchecked(*NAMES) == "it did not run with 3 ranks"


# What the loop receives


def test_batches_with_no_loader_are_cut_into_rows():
    result = coverage(Pipeline(visible=False, cut=whole))
    assert (result.passed(*NAMES), "cut into rows" in result.notes) == (True, True)
    coverage(Pipeline(by_rank(*MIXED_UP), visible=False, cut=whole)).only("shard-overlap")


@pytest.mark.parametrize("wrapper", [{}, {"volume": lambda at: 1}], ids=["in collate", "in a wrapper"])
def test_samples_that_are_dealt_out_after_the_fetch_are_judged_as_they_arrive(wrapper):
    def pipeline(share, keep):
        return Pipeline(share, size=24, batch=4, cut=lambda at, samples: samples[keep(at) :: at.ranks], **wrapper)

    assert coverage(pipeline(everything, lambda at: at.rank), ranks=(1, 2)).passed(*NAMES)
    coverage(pipeline(everything, lambda at: 0), ranks=(1, 2)).only("shard-overlap")
    coverage(pipeline(dealt, lambda at: at.rank)).only("missing-samples")


def test_a_wrapper_that_cannot_be_cut_is_seen_through_while_it_keeps_the_volume_of_a_sample():
    coverage(Pipeline(by_rank(*MIXED_UP), volume=lambda at: 100 + at.ranks)).only("shard-overlap")
    halved = coverage(Pipeline(by_rank(*MIXED_UP), volume=lambda at: 100 // at.ranks))
    assert "pass key=" in halved.why_unchecked(*NAMES)


def test_a_wrapper_around_two_datasets_proves_nothing():
    both = [*Pipeline(volume=lambda at: 1, cut=whole).events(run()), events.Loader(dataset=1)]
    assert "several loaders" in judged("coverage", trace(both)).why_unchecked(*NAMES)


def test_a_torch_without_the_hooks_says_so_where_that_matters():
    blind = Pipeline(by_rank(*MIXED_UP), visible=False, extra=lambda at: [events.ProbeFailed("loaders", "no hook")])
    assert coverage(blind).why_unchecked(*NAMES) == "no hook"


@pytest.mark.parametrize("shuffle", [None, lambda at: at.epoch], ids=["in order", "shuffled"])
def test_a_counter_of_steps_is_not_taken_for_an_id(shuffle):
    def counting(share):
        return Pipeline(share, stream=True, shuffle=shuffle, fields=lambda at, value: {"step": at.step, "id": value})

    runs = run(epochs=2), run(2, epochs=2)
    assert coverage(counting(dealt), *runs).passed(*NAMES)
    coverage(counting(lambda at, values: values[:: at.ranks]), *runs).only("shard-overlap")


def test_labels_beside_noise_name_nothing():
    pipeline = Pipeline(
        by_rank(ALL[:6], ALL[:6]), stream=True, noise=FRESH_NOISE, fields=lambda at, v: {"label": v % 3}
    )
    assert "equal counts prove nothing" in coverage(pipeline, run(epochs=2), run(2, epochs=2)).why_unchecked(*NAMES)


def test_data_that_is_mostly_equal_samples_proves_nothing():
    answers = Pipeline(stream=True, fields=lambda at, value: {"": value % 2})
    assert "most samples are equal" in coverage(answers).why_unchecked(*NAMES)


def test_ranks_that_each_number_data_of_their_own_from_zero_do_not_overlap():
    files = Pipeline(everything, stream=True, fields=lambda at, value: {"line": value, "text": f"{at.rank}/{value}"})
    assert coverage(files, ranks=(1, 2)).passed(*NAMES)


def test_data_that_ranks_make_from_their_own_seeds_keeps_its_indices():
    made = Pipeline(fields=lambda at, value: {"x": (value, at.rank * (at.seeding == "per-rank"))})
    result = coverage(made, run(), run(2), run(2, seeding="per-rank"))
    assert (result.passed(*NAMES), "index" in result.notes) == (True, True)


def test_a_dataset_that_each_rank_has_put_in_another_order_is_judged_by_content():
    reordered = Pipeline(fields=lambda at, value: {"id": shuffled(ALL, at.rank)[value]})
    assert coverage(reordered).only("shard-overlap").witness[0].startswith("sample id=")


# Nodes


def by_local_rank(at, values):
    return values[at.local_rank :: at.ranks]


def test_a_fault_on_several_nodes_alone_is_a_warning_unless_they_were_asked_for():
    runs = run(), run(4, nodes=2)
    fact = coverage(Pipeline(by_local_rank), *runs).only("shard-overlap", severity="warning")
    assert "several nodes" in fact.circumstance.remark
    coverage(Pipeline(by_local_rank), *runs, nodes=2).only("shard-overlap")


def test_a_fault_of_the_rank_count_that_the_nodes_brought_along_is_not_reported():
    on_four = Pipeline(lambda at, values: values[:3] if at.ranks == 4 else dealt(at, values))
    assert coverage(on_four, run(), run(2), run(4, nodes=2)).passed(*NAMES)


def test_an_iterator_that_only_workers_renew_is_lost_without_them_and_not_repeated_with_them():
    def share(at, values):
        return [] if at.epoch and not at.workers else dealt(at, values)

    pipeline = Pipeline(share, stream=True, fields=lambda at, value: {"letter": value // 2})
    coverage(pipeline, run(epochs=2), run(1, 2, epochs=2)).only("missing-samples", "Epoch 1 delivers nothing")


def test_ranks_with_the_right_count_of_nameless_samples_may_still_be_copies():
    noise = [Noise(lambda at, value: at.epoch)]
    pipeline = Pipeline(lambda at, values: values[: 48 // at.ranks], 48, stream=True, noise=noise)
    pipeline.fields = lambda at, value: {}
    result = checked("coverage", pipeline, run(epochs=2), run(2, epochs=2), ranks=(1, 2))
    result.only("shard-overlap", "deliver the very same samples")


def test_a_stream_that_draws_with_replacement_is_not_held_to_a_policy():
    def with_replacement(at, values):
        return values[:24] * 2 if at.ranks == 1 else dealt(at, values[:24])

    noise = [Noise(lambda at, value: value, used=False)]
    pipeline = Pipeline(with_replacement, 48, stream=True, shuffle=lambda at: 0, noise=noise)
    result = checked("coverage", pipeline, run(), run(2), ranks=(1, 2), coverage="exact")
    assert (result.found, "drawn at random" in result.why_unchecked("missing-samples")) == ({}, True)


def enlarged(modulus):
    """Each epoch shuffles five copies of the indices together."""
    return Pipeline(lambda at, values: dealt(at, [n % modulus(at) for n in shuffled(range(120), at.epoch)]), size=24)


def test_a_sampler_that_gives_each_sample_equally_often_owes_them_all():
    runs = run(epochs=2), run(2, epochs=2)
    assert coverage(enlarged(lambda at: 24), *runs).passed(*NAMES)
    coverage(enlarged(lambda at: 24 // at.ranks), *runs).only("missing-samples", "12 of the 24 samples")


@pytest.mark.parametrize(("length", "expected"), [(100, {"missing-samples": "warning"}), (90, {})])
def test_a_part_that_is_repeated_up_to_the_length_of_the_whole_dataset_warns(length, expected):
    pipeline = Pipeline(lambda at, values: dealt(at, [n % 64 for n in shuffled(range(length), at.epoch)]), size=100)
    assert coverage(pipeline, run(epochs=2), run(2, epochs=2)).found == expected
