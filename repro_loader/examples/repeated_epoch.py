"""`DistributedSampler` shuffles from its seed and its epoch, and the epoch stays 0 until the loop sets it. These
targets are loops, because for a factory the harness calls `set_epoch` itself."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from repro_loader import Env

DATA = TensorDataset(torch.arange(48))


def broken(env: Env) -> Iterator[list[torch.Tensor]]:
    sampler = DistributedSampler[int](DATA, env.world_size, env.rank, seed=env.seed)
    loader = DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
    for _ in env.epochs():
        yield from loader


def fixed(env: Env) -> Iterator[list[torch.Tensor]]:
    sampler = DistributedSampler[int](DATA, env.world_size, env.rank, seed=env.seed)
    loader = DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
    for epoch in env.epochs():
        sampler.set_epoch(epoch)
        yield from loader
