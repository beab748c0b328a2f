"""Exclusion in marked sections, and the order of locks."""

import pytest
from simulator import judged, run, trace

from repro_loader.history import events

MS = 10**6


def held(names):
    return [events.LockUse(name, name.rstrip("'")) for name in names]


def visit(worker, entered, *locks, section="s", lasts=MS, **others):
    return events.SectionVisit(
        section, entered, entered + lasts, held(locks), f"io.py:{worker}", worker=worker, **others
    )


def sections(*visits, **scenario):
    return judged("locks", trace([events.EpochStart(0), *visits], run(1, 2, **scenario)))


def waits(*chains, workers=3):
    """Each chain is a worker, the locks that it holds, and last the one that it wants."""
    happened = [
        events.LockWait(held(locks)[-1], held(locks)[:-1], f"io.py:{line}", worker=worker)
        for line, (worker, *locks) in enumerate(chains)
    ]
    return judged("locks", trace(happened, run(1, workers)))


@pytest.mark.parametrize("second", ["a", "leader:a"])
def test_one_lock_for_all_holders_passes(second):
    assert sections(visit(0, MS, "a"), visit(1, 2 * MS, second, "b")).passed("lock-overlap", "lock-not-shared")


def test_exclusion_is_not_checked_without_two_holders_of_one_section():
    assert "no code is marked" in sections().why_unchecked("lock-overlap", "lock-not-shared")
    apart = sections(visit(0, MS), visit(1, MS, section="other"))
    assert apart.why_unchecked("lock-overlap", "lock-not-shared") == "no section had two holders"
    assert apart.why_unchecked("lock-order") == "no lock was taken while another was held"


def test_two_holders_at_once_are_an_overlap():
    visits = visit(0, MS), visit(0, 2 * MS, lasts=2 * MS), visit(1, 3 * MS), visit(0, 5 * MS)
    fact = sections(*visits).only("lock-overlap", "inside section 's' at once")
    assert fact.witness == [
        "rank 0 worker 0: inside from 0.000 to 2.000 ms, holding no lock",
        "rank 0 worker 1: inside from 1.000 to 2.000 ms, holding no lock",
    ]
    assert fact.site == "io.py:1"


def test_an_overlap_in_an_experiment_does_not_count():
    assert sections(visit(0, MS), visit(1, MS), read_twice=True).found == {}


@pytest.mark.parametrize(
    ("locks", "words", "shown"),
    [
        (["a'"], "each holder has a lock of its own", "a"),
        (["b"], "no lock in common", "b"),
        ([], "in common", "no lock"),
    ],
)
def test_different_locks_fail_even_with_no_overlap(locks, words, shown):
    fact = sections(visit(0, MS, "a"), visit(1, 2 * MS, *locks)).only("lock-not-shared", words)
    assert (fact.witness, fact.site) == (["rank 0 worker 0 holds a", f"rank 0 worker 1 holds {shown}"], "io.py:1")


def test_no_visible_lock_and_no_overlap_is_a_warning_under_fork_alone():
    visits = visit(0, MS), visit(1, 2 * MS, thread="reader")
    fact = sections(*visits).only("lock-not-shared", "No lock was seen around section 's'", "warning")
    assert (fact.witness[1], fact.site) == ("rank 0 worker 1 thread 'reader' holds no lock", "io.py:0")
    assert sections(*visits, start="spawn").passed("lock-not-shared")


def test_building_needs_no_lock_against_loading_but_does_against_building():
    assert sections(visit(None, 9, lasts=1), visit(0, 10, "a")).passed("lock-not-shared")
    sections(visit(None, 1, "a", lasts=1), visit(None, 5, "b", lasts=1, rank=1)).only("lock-not-shared")


def test_opposite_orders_fail_even_with_no_deadlock():
    fact = waits((0, "a", "b"), (1, "b", "a"), (2, "c", "a")).only("lock-order", "opposite orders")
    assert fact.witness == [
        "rank 0 worker 0 takes b while holding a, at io.py:0",
        "rank 0 worker 1 takes a while holding b, at io.py:1",
    ]
    assert waits((0, "a", "b"), (1, "b", "c"), (2, "c", "a")).only("lock-order").site == "io.py:2"


@pytest.mark.parametrize(
    "chains",
    [
        [(0, "a", "b"), (1, "a", "b")],
        [(0, "gate", "a", "b"), (1, "gate", "b", "a")],
        [(None, "a", "b"), (None, "b", "a")],
        [(0, "thread:a", "thread:b"), (0, "thread:b", "thread:a")],
        [(0, "a", "a")],
    ],
    ids=["one order", "common outer lock", "one thread", "a worker's own locks", "reentrant"],
)
def test_orders_that_cannot_meet_pass(chains):
    assert waits(*chains).passed("lock-order")


def test_one_worker_with_both_orders_fails_if_another_could_get_either_sample():
    chains = (0, "a", "b"), (0, "b", "a")
    waits(*chains, workers=2).only("lock-order")
    assert waits(*chains, workers=1).passed("lock-order")


@pytest.mark.parametrize(("length", "found"), [(5, True), (6, False)])
def test_cycles_are_followed_through_five_locks(length, found):
    assert bool(waits(*((n, str(n), str((n + 1) % length)) for n in range(length))).found) == found


def test_sections_are_judged_within_a_node():
    def on(*nodes):
        places = [events.Placed(node, rank=rank) for rank, node in enumerate(nodes)]
        visits = [visit(None, MS, rank=rank) for rank in range(2)]
        return judged("locks", trace([*places, *visits], run(2)))

    assert (on("a", "b").found, on("a", "a").found) == ({}, {"lock-overlap": "error"})


def test_a_section_that_was_named_and_never_entered_is_not_passed():
    visits = [visit(0, MS, "lock"), visit(1, 3 * MS, "lock")]
    result = judged("locks", trace([events.EpochStart(0), *visits], run(1, 2)), sections=("s", "io.read"))
    assert result.why_unchecked("lock-overlap", "lock-not-shared") == "sections='io.read' was never entered"
    assert "the pipeline does not call it" in result.notes
