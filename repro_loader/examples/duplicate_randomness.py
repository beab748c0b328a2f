"""torch seeds the global generators in each worker, but not a generator that the dataset owns. Every worker gets a
copy in the same state, and adds the same noise to its samples."""

import numpy as np
from torch.utils.data import Dataset

from repro_loader import Env
from repro_loader.reference import SeededDataset


class Noisy(Dataset[float]):
    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> float:
        return index + np.random.normal()


class NoisyFromOwnGenerator(Noisy):
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def __getitem__(self, index: int) -> float:
        return index + self.rng.normal()


def broken(env: Env) -> Dataset[float]:
    return NoisyFromOwnGenerator(env.seed)


def fixed(env: Env) -> Dataset[float]:
    return SeededDataset(Noisy(), seed=env.seed)
