from torch.utils.data import DataLoader, IterableDataset


def test_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(12))

    loader = DataLoader(Stream(), batch_size=4)
    assert len(list(loader)) == 3


def test_table():
    assert len(list(DataLoader(range(12), batch_size=4, shuffle=True))) == 3
