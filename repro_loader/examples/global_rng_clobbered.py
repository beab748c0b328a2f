"""With no workers, `__getitem__` runs in the training process, and seeding there also resets the generator that
dropout draws from. `SeededDataset` seeds each sample too, and then puts the trainer's state back."""

import torch
from torch.utils.data import Dataset

from repro_loader import Env
from repro_loader.reference import SeededDataset


class Noisy(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> torch.Tensor:
        return index + torch.rand(4)


class Reseeding(Noisy):
    def __init__(self, seed: int) -> None:
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __getitem__(self, index: int) -> torch.Tensor:
        torch.manual_seed(hash((self.seed, self.epoch, index)))
        return super().__getitem__(index)


def broken(env: Env) -> Dataset[torch.Tensor]:
    return Reseeding(env.seed)


def fixed(env: Env) -> Dataset[torch.Tensor]:
    return SeededDataset(Noisy(), seed=env.seed)
