import pytest
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize("copy", range(4))
def test_same_loader(copy):
    assert len(list(DataLoader(Stream()))) == 8


@pytest.mark.repro_loader(ranks=[1, 2], workers=0)
def test_seed(repro, repro_scenario):
    assert repro.run(lambda env: env.seed, repro_scenario) == [repro_scenario.seed] * repro_scenario.ranks
    with open("seeds", "a") as seeds:
        seeds.write(f"{repro_scenario.seed}\n")
