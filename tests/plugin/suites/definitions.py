import pytest
from torch.utils.data import DataLoader, Dataset


class Base(Dataset):
    def __len__(self):
        return 3


def make_dataset():
    class Local(Base):
        def __getitem__(self, index):
            return index

    return Local()


def test_fixture(repro):
    trace = repro.record(make_dataset(), workers=1, start="spawn", epochs=1)
    assert trace.start == "spawn"
    assert [delivery.sample.position for delivery in trace.samples] == [0, 1, 2]


@pytest.mark.repro_loader(workers=1, start=["fork", "spawn"], epochs=1, delays="off")
def test_discovered():
    assert len(list(DataLoader(make_dataset()))) == 3
