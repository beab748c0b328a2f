"""Coverage of epochs that the harness cut short: endless streams, and prefixes of long ones."""

import random

import pytest
from simulator import Noise, Pipeline, by_rank, checked, dealt, run, shuffled

ENDLESS = {"stream": True, "built": {"endless": True}}
NAMES = ("shard-overlap", "missing-samples")


def cut(pipeline, batches, larger=None, **options):
    runs = [each.but(max_batches=batches) for each in (run(), larger or run(2))]
    return checked("coverage", pipeline, *runs, **{"seeding": "same", "ranks": (1, 2), **options})


def endless(share, **others):
    return Pipeline(lambda at, values: list(share(at, values)) * 20, **{"stream": True, **others})


def test_an_endless_stream_is_judged_over_its_first_pass():
    assert cut(endless(dealt), 14).passed(*NAMES)
    assert cut(endless(dealt), 14, run(1, 2)).passed(*NAMES)


def test_workers_that_each_cycle_through_everything_overlap():
    result = cut(endless(lambda at, values: values), 14, run(1, 2))
    fact = result.only("shard-overlap", "In the first pass, 4 deliveries are repeats.")
    assert fact.witness[0].startswith("sample id=0 came from rank 0 worker 0 (batch 0), rank 0 worker 1 (batch 1)")


def test_samples_are_missing_once_every_reader_has_begun_again():
    fact = cut(endless(by_rank([0, 1], [2, 2]), keyed=True), 14).only(
        "missing-samples", "9 of the 12 samples have not been"
    )
    assert fact.witness == ["never delivered: 3, 4, 5, 6, 7, 8, 9, 10 and 1 more"]
    cut(endless(by_rank(range(4), range(4, 8))), 14).only("missing-samples")
    assert cut(endless(by_rank(range(4), range(4, 9))), 14).passed(*NAMES)


def test_a_reader_that_has_not_begun_again_may_still_deliver_the_rest():
    assert cut(endless(by_rank([0, 1], range(100, 130))), 14).found == {}


def test_a_prefix_of_random_samples_shows_nothing_unless_they_have_ids():
    noise = [Noise(lambda at, value: at.ranks)]
    assert "pass key=" in cut(Pipeline(stream=True, noise=noise, fields=lambda at, value: {}), 2).why_unchecked(
        "shard-overlap"
    )
    assert cut(Pipeline(noise=noise, keyed=True, **ENDLESS), 2).passed("shard-overlap")
    assert cut(Pipeline(**ENDLESS), 2).passed("shard-overlap")


def test_a_short_run_for_another_purpose_does_not_spoil_a_whole_one():
    assert checked("coverage", Pipeline(), run(), run(2, max_batches=1)).passed(*NAMES)


def test_a_run_that_outgrows_the_limit_that_the_smallest_fits_is_still_judged():
    cut(Pipeline(lambda at, values: values, stream=True), 6, run(1, 2)).only("shard-overlap", "deliveries are repeats")


@pytest.mark.parametrize(
    ("stream", "common", "fails"), [(False, 1, True), (True, 2, True), (True, 0, False), (True, 15, True)]
)
def test_readers_that_keep_to_their_shares_are_held_to_the_rule_for_an_epoch(stream, common, fails):
    shares = range(30), [*range(common), *range(30 + common, 60)]
    assert ("shard-overlap" in cut(endless(by_rank(*shares), stream=stream, size=60), 60).found) == fails


def test_a_first_pass_that_was_not_read_whole_proves_nothing():
    runs = run(max_batches=14), run(2, max_batches=14)
    uneven = endless(by_rank([0, 1], range(100, 130)))
    assert "only a prefix" in checked("coverage", uneven, *runs).why_unchecked("missing-samples")


def test_a_prefix_passes_only_an_endless_stream_whose_readers_deal_out_what_one_reads():
    result = cut(Pipeline(size=999, **ENDLESS), 8)
    assert result.passed("shard-overlap")
    assert result.verdict.checks["shard-overlap"].part == "on the first 8 batches of an endless stream"
    assert "only a prefix" in cut(Pipeline(stream=True, size=999), 8).why_unchecked("missing-samples")
    sized = Pipeline(stream=True, size=999, length=lambda at, batches: batches)
    apart = Pipeline(size=99_999, shuffle=lambda at: at.rank, **ENDLESS)
    for pipeline in (sized, apart, Pipeline(stream=True, size=999)):
        assert "only a prefix" in cut(pipeline, 8).why_unchecked(*NAMES)


def test_readers_of_a_prefix_may_not_repeat_each_other_beyond_chance():
    own_orders = Pipeline(lambda at, values: shuffled(values, at.rank), stream=True, size=400)
    cut(own_orders, 150).only("shard-overlap", "come from several readers")
    cut(Pipeline(lambda at, values: values, stream=True, size=999), 8).only("shard-overlap", "the very same samples")


def test_endless_draws_with_replacement_must_only_differ_between_ranks():
    def draws(seed):
        return Pipeline(lambda at, values: random.Random(seed(at)).choices(values, k=999), size=40)

    result = cut(draws(lambda at: at.rank), 50)
    assert (result.passed("shard-overlap"), "drawn at random" in result.why_unchecked("missing-samples")) == (
        True,
        True,
    )
    cut(draws(lambda at: 0), 50).only("shard-overlap", "deliver the very same samples")


def test_an_endless_stream_with_noise_is_named_by_the_field_that_cycles():
    noise = [Noise(lambda at, value: (at.rank, at.step))]
    assert cut(endless(dealt, size=24, noise=noise), 26).passed(*NAMES)
    cut(endless(lambda at, values: values[:: at.ranks], size=24, noise=noise), 26).only("shard-overlap")


def leaving_out(gaps, rounds=1):
    """Two ranks lose these samples, which one rank delivers."""

    def share(at, values):
        return dealt(at, [value for value in values if at.ranks == 1 or value not in gaps]) * rounds

    return Pipeline(share, stream=True, size=96)


@pytest.mark.parametrize(
    ("gaps", "policy", "severity"),
    [
        ([30, 31, 62, 63, 94, 95], "auto", "warning"),
        ([30, 31, 62, 63, 94, 95], "dropped", "warning"),
        ([30, 31, 62, 63, 94, 95], "padded", "error"),
        ([29, 30, 61, 62, 93, 94], "auto", "error"),
        ([28, 29, 30, 31, 94, 95], "auto", "error"),
        ([each for each in range(96) if each % 12 > 9], "auto", "error"),
    ],
)
def test_a_tail_at_the_end_of_each_file_is_a_warning(gaps, policy, severity):
    whole = checked("coverage", leaving_out(gaps), run(), run(2), seeding="same", coverage=policy)
    endless = cut(leaving_out(gaps, rounds=20), 150, coverage=policy)
    assert whole.found == endless.found == {"missing-samples": severity}


def test_more_ranks_that_outgrow_the_limit_may_hide_a_loss_beyond_it():
    pipeline = Pipeline(by_rank(range(0, 40, 2), range(1, 40, 2)), stream=True)
    assert "prefix" in cut(pipeline, 6).why_unchecked(*NAMES)


def test_readers_whose_shares_are_less_than_a_batch_are_judged_too():
    def cycling(share):
        return cut(endless(share, size=6, batch=4, keyed=True), 14)

    assert cycling(dealt).passed(*NAMES)
    cycling(lambda at, values: values).only("shard-overlap", "the very same samples")
