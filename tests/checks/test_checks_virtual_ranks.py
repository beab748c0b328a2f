"""Virtual ranks leave only counts of indices, which are judged by the rules for real ranks."""

import numpy as np
import pytest
from simulator import Outcome, run, trace

from repro_loader.checks import virtual_ranks
from repro_loader.scenario.options import Options
from repro_loader.trace.events import VirtualFailure
from repro_loader.trace.shares import Shares, count_ids


def shares(*ids, declared=None):
    steps = list(map(len, ids))
    arrays = {f"rank {rank}": np.array(each) for rank, each in enumerate(ids)}
    return Shares(arrays, steps, declared or steps, size=40, members=[[0, 0, 20], [1, 20, 40]])


def judged(ours, usual=None, **options):
    usual, options = usual or shares(range(40)), Options(**options)
    counted = trace([count_ids(ours, usual, usual, 0)], run(len(ours.ids), virtual=True))
    return Outcome(virtual_ranks.judge(counted, options), options)


def test_a_correct_sampler_passes():
    assert judged(shares(range(20), range(20, 40))).passed(*virtual_ranks.NAMES)
    assert judged(shares(range(40))).passed(*virtual_ranks.NAMES)


def test_a_failure_is_a_crash_and_a_skip_a_note():
    def failed(skipped):
        return Outcome(
            virtual_ranks.judge(trace([VirtualFailure(0, "E", skipped, "a\nb", "s.py:1")], run(64)), Options())
        )

    fact = failed(False).only("crash", "The pipeline failed: E")
    assert (fact.witness, fact.site) == (["a", "b"], "s.py:1")
    assert (failed(True).found, failed(True).notes) == ({}, "Not run with 64 ranks: E")


def test_overlap_and_gaps_fail():
    judged(shares(range(21), range(19, 40))).only("shard-overlap", "2 repeats and misses 0 of 40")
    assert judged(shares(range(19), range(20, 39))).only("missing-samples").witness == ["never delivered: 19, 39"]


def test_a_member_that_is_never_drawn_fails():
    judged(shares(range(20)), shares(range(20))).only("missing-samples", "Member 1 of the ConcatDataset")


@pytest.mark.parametrize(("coverage", "severity"), [("auto", "error"), ("exact", "warning")])
def test_uneven_ranks_show_the_longest_and_the_shortest(coverage, severity):
    result = judged(shares(range(10), range(10, 25), range(25, 40)), coverage=coverage)
    assert result.only("uneven-ranks", "in epoch 0", severity).witness == ["batches of rank 1: 15, rank 0: 10"]


def test_a_length_is_checked_where_there_is_one():
    judged(shares(range(20), range(20, 40), declared=[20, 40])).only("wrong-length", "says 40, but rank 1 gets 20")
    assert judged(shares(range(40), declared=[None])).why_unchecked("wrong-length") == "the sampler has no length"


@pytest.mark.parametrize("asked", [{"ranks": (2,)}, {"virtual_ranks": (2,)}])
def test_a_single_gpu_sampler_fails_only_if_ranks_were_asked_for(asked):
    unsharded = shares(range(40), range(40))
    assert "single-GPU" in judged(unsharded).why_unchecked("shard-overlap", "missing-samples", "uneven-ranks")
    judged(unsharded, **asked).only("shard-overlap")
