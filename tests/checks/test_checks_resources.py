"""Leaks, and the memory of workers."""

import pytest
from simulator import Pipeline, checked, run

from repro_loader.trace import events

MB = 2**20


def counting(counts, moment="epoch", kind="loader", **scenario):
    censuses = [events.Census(moment, {"threads": count}, {"threads": f"pump {count}"}) for count in counts]
    pipeline = Pipeline(extra=lambda at: censuses, built={"kind": kind})
    return checked("resources", pipeline, run(experiment="leaks", **scenario))


def holding(size, *scenarios):
    def extra(at):
        return [events.PrivateMemory(each, worker=n) for n in range(at.workers) for each in (size(at, n), MB)]

    return checked("resources", Pipeline(extra=extra), *scenarios or (run(), run(1, 1), run(1, 3)))


@pytest.mark.parametrize(("moment", "words"), [("epoch", "each epoch"), ("discarded", "each loader")])
def test_three_rises_in_a_row_are_a_leak(moment, words):
    fact = counting([1, 2, 3, 5], moment).only("leak", f"The number of threads grows with {words}")
    assert fact.witness == ["rank 0 holds 1 then 2 then 3 then 5 threads, such as pump 5"]


def test_a_lazy_start_is_no_leak():
    assert counting([1, 2, 3, 3]).passed("leak")
    assert counting([1, 2, 3]).why_unchecked("leak") == "no run had enough epochs"


def test_what_our_own_early_stop_strands_is_no_leak():
    assert counting([1, 2, 3, 4], kind="loop", max_batches=2).found == {}
    counting([1, 2, 3, 4], kind="loop").only("leak")
    counting([1, 2, 3, 4], max_batches=2).only("leak")


def test_a_copy_of_the_data_in_each_worker_is_a_warning():
    result = holding(lambda at, worker: (50 if at.workers == 1 else 40) * MB)
    fact = result.only("memory-per-worker", "about 40 MB", "warning")
    assert fact.witness == ["with 1 worker, each holds 50 MB", "with 3 workers, each holds 40 MB"]
    assert result.shown_by == {run(1, 3)}


@pytest.mark.parametrize(
    "size",
    [lambda at, n: 40 * MB - 1, lambda at, n: (101 if at.workers == 1 else 80) * MB, lambda at, n: 99 * MB * (n == 0)],
    ids=["small", "split", "one worker alone"],
)
def test_memory_that_is_not_a_large_copy_each_passes(size):
    assert holding(size).passed("memory-per-worker")


def test_memory_needs_two_worker_counts_on_equally_many_ranks():
    result = holding(lambda at, worker: 99 * MB, run(1, 1), run(2, 3))
    assert "two worker counts" in result.why_unchecked("memory-per-worker")
