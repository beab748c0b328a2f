"""The numbers of batches: between ranks, between replicas, and against `len`."""

import pytest
from simulator import Pipeline, by_rank, checked, judged, run, trace

from repro_loader.history import events

LOPSIDED = Pipeline(by_rank(range(8), range(8, 12)))


def test_even_ranks_with_a_true_length_pass():
    result = checked("coverage", Pipeline(length=lambda at, batches: batches), run(), run(2))
    assert result.passed("uneven-ranks", "wrong-length")
    assert result.why_unchecked("replica-mismatch") == "no replicas= were declared"


def test_steps_are_not_checked_without_ranks_a_length_or_a_whole_epoch():
    result = checked("coverage", Pipeline(), run())
    assert result.why_unchecked("uneven-ranks") == "no whole epoch ran on several ranks"
    assert result.why_unchecked("wrong-length") == "the pipeline has no length"
    cut = checked("coverage", Pipeline(length=lambda at, batches: batches), run(max_batches=2))
    assert cut.why_unchecked("wrong-length") == "no whole epoch ran"


def test_uneven_ranks_fail_and_only_warn_under_exact_coverage():
    result = checked("coverage", LOPSIDED, run(), run(2), run(2, 1), seeding="same")
    assert result.only("uneven-ranks", "in epoch 0, which would hang").witness == ["batches of rank 0: 4, rank 1: 2"]
    assert result.shown_by == {run(2), run(2, 1)}
    checked("coverage", LOPSIDED, run(), run(2), coverage="exact").only("uneven-ranks", severity="warning")


def test_uneven_ranks_that_the_other_seeding_cures_only_warn():
    pipeline = Pipeline(lambda at, values: (LOPSIDED if at.seeding == "same" else Pipeline).share(at, values))
    fact = checked("coverage", pipeline, run(), run(2)).only("uneven-ranks", severity="warning")
    assert "seed + rank" in fact.circumstance.remark
    checked("coverage", LOPSIDED, run(), run(2)).only("uneven-ranks")


def test_a_rank_that_hangs_with_more_batches_shows_uneven_ranks():
    hung = Pipeline(LOPSIDED.share, extra=lambda at: [events.Hang({})]).run(run(2, max_batches=2, skim=3))
    assert judged("coverage", hung).only("uneven-ranks").witness == ["batches of rank 0: 3 or more, rank 1: 2"]


def test_replicas_must_get_the_same_batches_and_count_once():
    grouped = Pipeline(lambda at, values: values[at.rank // 2 :: at.ranks // 2])
    assert checked("coverage", grouped, run(2), run(4), replicas=2).passed("replica-mismatch", "shard-overlap")
    drifting = Pipeline(shuffle=lambda at: at.rank * at.epoch, share=grouped.share)
    fact = checked("coverage", drifting, run(2, epochs=2), replicas=2).only("replica-mismatch", "Ranks 0 and 1 form")
    assert fact.witness[0] == "rank 0, epoch 1, batch 0, field 'id'"
    assert checked("coverage", drifting, run(2, epochs=2, max_batches=5), replicas=2).passed("replica-mismatch")


def test_a_wrong_length_gives_both_numbers():
    pipeline = Pipeline(length=lambda at, batches: batches - at.epoch)
    checked("coverage", pipeline, run(1, 2, epochs=2)).only(
        "wrong-length", "says 5, but rank 0 gets 6 batches in epoch 1"
    )


def test_a_loader_inside_a_loop_has_its_length_checked():
    def loop(declared):
        return judged("coverage", trace([*Pipeline().events(run()), events.LoaderEnd(declared, 4)]))

    loop(3).only("wrong-length", "len() says 3, but rank 0 gets 4")
    assert loop(4).passed("wrong-length")


def test_of_many_uneven_ranks_the_longest_and_the_shortest_are_shown():
    result = checked("coverage", Pipeline(size=25, batch=1), run(), run(12), seeding="same")
    assert result.only("uneven-ranks").witness == ["batches of rank 0: 3, rank 1: 2"]


@pytest.mark.parametrize(
    ("loader", "uncounted", "severity"),
    [
        ({}, [1], "warning"),
        ({}, [2], "error"),
        ({}, [-1], "error"),
        ({}, [1, 2], "error"),
        ({"drop_last": True}, [-1], "warning"),
        ({"drop_last": True}, [1], "error"),
        ({"batch_size": None}, [1], "error"),
    ],
)
def test_a_length_only_warns_where_one_partial_batch_per_worker_explains_it(loader, uncounted, severity):
    stream = Pipeline(stream=True, loader=lambda at: loader, length=lambda at, batches: batches - uncounted[at.epoch])
    checked("coverage", stream, run(1, 2, epochs=len(uncounted))).only("wrong-length", severity=severity)
