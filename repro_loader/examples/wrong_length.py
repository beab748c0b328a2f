"""The sampler yields one rank's share, but reports the length of the whole dataset. A learning-rate schedule that is
sized from `len(loader)` never reaches its end."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler, TensorDataset

from repro_loader import Env
from repro_loader.reference import DistributedSampler

DATA = TensorDataset(torch.arange(48))


class Strided(Sampler[int]):
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(DATA), self.world_size))

    def __len__(self) -> int:
        return len(DATA)


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    return DataLoader(DATA, batch_size=4, sampler=Strided(env.rank, env.world_size), num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    sampler = DistributedSampler(DATA, env.world_size, env.rank, shuffle=False)
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
