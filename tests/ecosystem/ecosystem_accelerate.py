"""Loaders that accelerate has prepared, which it shards itself."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DATA = TensorDataset(torch.arange(48))


def prepared(env):
    set_seed(env.seed)
    return Accelerator(cpu=True).prepare(DataLoader(DATA, batch_size=4, shuffle=True, num_workers=env.num_workers))


def prepared_with_distributed_sampler(env):
    sampler = DistributedSampler(DATA, env.world_size, env.rank, shuffle=False)
    return Accelerator(cpu=True).prepare(DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers))
