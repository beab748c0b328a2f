"""Each rank takes its share of the data, and the sampler then takes a share of that share. Two ranks train on half of
the data, and eight on an eighth."""

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from repro_loader import Env
from repro_loader.reference import DistributedSampler

DATA = TensorDataset(torch.arange(72))


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    share = Subset(DATA, range(env.rank, len(DATA), env.world_size))
    sampler = DistributedSampler(share, env.world_size, env.rank, seed=env.seed)
    return DataLoader(share, batch_size=4, sampler=sampler, num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    sampler = DistributedSampler(DATA, env.world_size, env.rank, seed=env.seed)
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
