import pytest
from torch.utils.data import DataLoader, IterableDataset

pytestmark = pytest.mark.repro_loader(workers=[0, 2], delays="off")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.repro_loader(allow={"shard-overlap": "one reader \x1b[31monly"})
def test_allowed():
    assert len(list(DataLoader(Stream()))) == 8


@pytest.mark.repro_loader(skip="reads the real bucket")
def test_skipped():
    assert len(list(DataLoader(Stream()))) == 8


@pytest.mark.timeout(2)
@pytest.mark.repro_loader(ranks=[1, 2], allow={"mutated-source": "fixed since"})
def test_meant_for_ranks():
    assert len(list(DataLoader(range(8)))) == 8


def test_not_meant_for_ranks():
    assert len(list(DataLoader(range(8)))) == 8


@pytest.mark.repro_loader(allow={"shard-overlap": "known"})
def test_fixture_obeys(repro):
    report = repro.assert_sharded(DataLoader(Stream()), ranks=1)
    assert [finding.name for finding in report.allowed] == ["shard-overlap"]
    assert {trace.scenario.workers for trace in report.traces} == {0, 2}


@pytest.mark.repro_loader(allow={"shard-overlop": "typo"})
def test_unknown_name():
    raise AssertionError("must not run")


@pytest.mark.repro_loader(allow=["leak"])
def test_no_reason():
    raise AssertionError("must not run")


@pytest.mark.repro_loader(worker=2)
def test_unknown_option():
    raise AssertionError("must not run")
