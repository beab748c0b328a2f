"""The rank is part of each sample's seed, so a run on eight GPUs cannot be reproduced on two. Ranks read different
indices, so a seed for each sample keeps them apart without it."""

import random

from torch.utils.data import Dataset

from repro_loader import Env
from repro_loader.reference import SeededDataset


class Noisy(Dataset[float]):
    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> float:
        return index + random.random()


def broken(env: Env) -> Dataset[float]:
    return SeededDataset(Noisy(), seed=env.seed + env.rank)


def fixed(env: Env) -> Dataset[float]:
    return SeededDataset(Noisy(), seed=env.seed)
