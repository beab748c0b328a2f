"""`default_rng()` with no argument takes its seed from the operating system, so `np.random.seed` has no effect on it.
`SeededDataset` seeds the global generators for each sample, from the seed, the epoch and the index."""

import numpy as np
from torch.utils.data import Dataset

from repro_loader import Env
from repro_loader.reference import SeededDataset


class Noisy(Dataset[float]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> float:
        return index + np.random.normal()


class NoisyFromEntropy(Noisy):
    def __getitem__(self, index: int) -> float:
        return index + np.random.default_rng().normal()


def broken(env: Env) -> Dataset[float]:
    return NoisyFromEntropy()


def fixed(env: Env) -> Dataset[float]:
    return SeededDataset(Noisy(), seed=env.seed)
