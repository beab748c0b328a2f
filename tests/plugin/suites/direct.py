import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from repro_loader import CheckFailed, Scenario, UsageError
from repro_loader.testing import NumberedDataset, NumberedStream


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_quick(repro):
    report = repro.check(NumberedStream(8))
    assert {(each.scenario.ranks, each.scenario.start, each.scenario.seed) for each in report.traces} == {
        (1, "fork", 0),
        (2, "fork", 0),
    }


def test_finding(repro):
    repro.assert_sharded(lambda env: DataLoader(Stream(), num_workers=env.num_workers), ranks=1)


def test_error_carries_the_report(repro):
    with pytest.raises(CheckFailed) as caught:
        repro.assert_disjoint(NumberedDataset(4), NumberedDataset(2), ranks=1, workers=0)
    assert [finding.name for finding in caught.value.report.findings] == ["shard-overlap"]


def test_nothing_to_look_at(repro):
    repro.assert_exclusive(NumberedDataset(4), ranks=1, workers=0)


@settings(max_examples=2, deadline=1, database=None)
@given(size=st.integers(2, 9))
def test_given(repro, repro_delay, size):
    assert repro.assert_deterministic(NumberedDataset(size), ranks=1, workers=0, delays="off").ok


def test_rank_fails(repro):
    def work(env):
        if env.rank == 1:
            raise KeyError("no such shard")
        torch.distributed.barrier()

    repro.run(work)


def test_rank_skips(repro):
    repro.run(lambda env: env.skip("needs four ranks"))


def test_scenario_is_passed_on(repro):
    scenario = Scenario(ranks=2, seed=5, params=(("size", 6),))
    trace = repro.record(lambda size: NumberedDataset(size), scenario, epochs=1, devices=True)
    assert (len(trace.samples), trace.scenario.seed) == (6, 5)
    with pytest.raises(UsageError, match="ranks: the scenario fixes this already"):
        repro.record(NumberedDataset(), scenario, ranks=3)


def test_results(repro):
    assert repro.run(torch.distributed.get_rank, ranks=3) == [0, 1, 2]
    assert [each.tolist() for each in repro.run(lambda: torch.ones(2))] == [[1, 1], [1, 1]]
    with pytest.raises(UsageError, match="the result of rank 0 cannot be pickled"):
        repro.run(lambda: threading.Lock(), ranks=1)
    with pytest.raises(UsageError, match="expected a plain function"):
        repro.run(3)
    with pytest.raises(UsageError, match="keywords such as ranks=2"):
        repro.run(print, 2)
    with pytest.raises(CheckFailed, match="hang"):
        repro.run(lambda: threading.Event().wait(), ranks=1, timeout=1)


def test_fuzz_raises_for_an_error(repro):
    def build(env, size):
        return [1 / (size - 3)]

    with pytest.raises(CheckFailed, match="ZeroDivisionError") as caught:
        repro.fuzz(build, size=st.just(3), examples=3, ranks=1, workers=0, start="fork")
    assert dict(caught.value.report.findings[0].scenario.params) == {"size": 3}
