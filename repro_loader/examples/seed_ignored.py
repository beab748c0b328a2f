"""`DistributedSampler` has a seed of its own, 0 by default, and ignores `torch.manual_seed`. Runs that are meant to
be independent all see the data in one order."""

import torch
from torch.utils.data import DistributedSampler, TensorDataset

from repro_loader import Env

DATA = TensorDataset(torch.arange(48))


def broken(env: Env) -> DistributedSampler[int]:
    return DistributedSampler(DATA, env.world_size, env.rank)


def fixed(env: Env) -> DistributedSampler[int]:
    return DistributedSampler(DATA, env.world_size, env.rank, seed=env.seed)
