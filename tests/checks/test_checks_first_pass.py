"""Coverage of epochs that the harness cut short: endless streams, and prefixes of long ones."""

import pytest
from simulator import Noise, Pipeline, by_rank, checked, dealt, run

NAMES = ("shard-overlap", "missing-samples")


def cut(pipeline, batches, larger=None, **options):
    runs = [each.but(max_batches=batches) for each in (run(), larger or run(2))]
    return checked("coverage", pipeline, *runs, **{"seeding": "same", "ranks": (1, 2), **options})


def endless(share, **others):
    return Pipeline(lambda at, values: list(share(at, values)) * 20, **{"stream": True, **others})


def test_an_endless_stream_is_judged_over_its_first_pass():
    assert cut(endless(dealt), 10).passed(*NAMES)
    assert cut(endless(dealt), 10, run(1, 2)).passed(*NAMES)


def test_workers_that_each_cycle_through_everything_overlap():
    result = cut(endless(lambda at, values: values), 10, run(1, 2))
    fact = result.only("shard-overlap", "Within the first pass, 6 of 12 deliveries repeat a sample.")
    assert fact.witness[0] == "sample id=0 came from rank 0 worker 0 (batch 0), rank 0 worker 1 (batch 1)"


def test_samples_are_missing_once_every_reader_has_begun_again():
    fact = cut(endless(by_rank([0, 1], [2]), keyed=True), 10).only("missing-samples", "9 of 12 samples have not been")
    assert fact.witness == ["never delivered: 3, 4, 5, 6, 7, 8, 9, 10 and 1 more"]
    cut(endless(by_rank(range(4), range(4, 8))), 10).only("missing-samples")
    assert cut(endless(by_rank(range(4), range(4, 9))), 10).passed(*NAMES)


def test_a_reader_that_has_not_begun_again_may_still_deliver_the_rest():
    assert cut(endless(by_rank([0, 1], range(100, 130))), 10).found == {}


@pytest.mark.parametrize(
    ("stream", "size", "common", "fails"),
    [(False, 12, 1, True), (True, 12, 3, False), (True, 12, 4, True), (True, 60, 6, False), (True, 60, 7, True)],
)
def test_an_index_may_not_repeat_but_a_few_contents_may_be_equal(stream, size, common, fails):
    shares = range(size // 2), [*range(common), *range(size // 2 + common, size)]
    result = cut(endless(by_rank(*shares), stream=stream, size=size), size)
    assert ("shard-overlap" in result.found) == fails


def test_readers_that_agree_in_their_only_batch_overlap():
    cut(Pipeline(lambda at, values: values, stream=True), 2).only("shard-overlap", "2 of 4 deliveries")


def test_a_prefix_shows_overlap_but_not_gaps():
    result = cut(Pipeline(), 2)
    assert result.passed("shard-overlap")
    assert "only a prefix of each epoch was read" in result.why_unchecked("missing-samples")


def test_a_prefix_of_random_samples_shows_nothing_unless_they_have_ids():
    noise = [Noise(lambda at, value: at.rank)]
    assert "pass key=" in cut(Pipeline(stream=True, noise=noise), 2).why_unchecked("shard-overlap")
    assert cut(Pipeline(stream=True, noise=noise, keyed=True), 2).passed("shard-overlap")
    assert cut(Pipeline(stream=True), 2).passed("shard-overlap")


def test_endless_draws_with_replacement_must_only_differ_between_ranks():
    draws = [0, 0, 1, 2, 3, 4, 5, 6, 7, 8]
    result = cut(Pipeline(lambda at, values: [each + at.rank for each in draws]), 4)
    assert result.passed(*NAMES)
    assert "`any`" in result.notes
    cut(Pipeline(lambda at, values: draws), 4).only("shard-overlap", "deliver the very same samples")


@pytest.mark.parametrize(("draws", "replaces"), [([0, 1, 2, 0, 3, 1], False), ([0, 1, 2, 0, 3, 4], True)])
def test_a_repeat_within_a_batch_of_the_end_is_the_next_pass(draws, replaces):
    assert ("`any`" in cut(Pipeline(lambda at, values: draws * 2), 3, run()).notes) == replaces


def test_a_short_run_for_another_purpose_does_not_spoil_a_whole_one():
    assert checked("coverage", Pipeline(), run(), run(2, max_batches=1)).passed(*NAMES)


def test_a_run_that_outgrows_the_limit_that_the_smallest_fits_is_still_judged():
    cut(Pipeline(lambda at, values: values, stream=True), 6, run(1, 2)).only("shard-overlap", "first pass")


@pytest.mark.parametrize(("common", "fails"), [(3, False), (4, True)])
def test_half_of_a_short_window_may_not_repeat_however_large_the_batches(common, fails):
    shares = range(4), [*range(common), *range(4 + common, 8)]
    assert ("shard-overlap" in cut(endless(by_rank(*shares), size=8, batch=4), 4).found) == fails


def test_gaps_need_the_smallest_run_and_every_reader_to_have_begun_again():
    assert cut(endless(by_rank([0, 1], [2, 3])), 6).found == {}
    one_ends = Pipeline(lambda at, values: [values * 2, [0] * 20, [1, 2]][at.ranks - 1 + at.rank], stream=True)
    assert cut(one_ends, 8, allow=("uneven-ranks",)).passed("missing-samples")
