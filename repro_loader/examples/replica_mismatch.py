"""Each pair of ranks holds the two halves of one model, so both must get the same batch. Sharding by the global rank
gives them different ones, and the halves combine activations of unrelated samples."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from repro_loader import Env
from repro_loader.reference import DistributedSampler

OPTIONS = {"replicas": 2}
DATA = TensorDataset(torch.arange(48))


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    sampler = DistributedSampler(DATA, env.world_size, env.rank, seed=env.seed)
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    sampler = DistributedSampler(DATA, env.data_world_size, env.data_rank, seed=env.seed)
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)
