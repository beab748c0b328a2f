"""25 samples on two ranks are 13 and 12, which is four batches and three. Rank 0 then waits in its fourth all-reduce
for a rank that has left the loop. `DistributedSampler` pads the shares to one length."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from repro_loader import Env
from repro_loader.reference import DistributedSampler

DATA = TensorDataset(torch.arange(25))


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    share = range(env.rank, len(DATA), env.world_size)
    return DataLoader(DATA, batch_size=4, sampler=share, num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    sampler = DistributedSampler(DATA, env.world_size, env.rank, shuffle=False)
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
