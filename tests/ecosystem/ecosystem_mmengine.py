"""mmengine's samplers, which take the rank from the process group."""

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import DataLoader, TensorDataset

DATA = TensorDataset(torch.arange(48))


def loader(env, sampler):
    return DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=env.num_workers)


def default_sampler(env):
    """With no seed, the sampler takes one that rank 0 draws and broadcasts."""
    return loader(env, DefaultSampler(DATA, shuffle=True))


def epoch_never_set(env):
    batches = default_sampler(env)
    for _ in env.epochs():
        yield from batches


def infinite_sampler(env):
    return loader(env, InfiniteSampler(DATA, shuffle=True, seed=env.seed))


def infinite_sampler_seeded_per_rank(env):
    return loader(env, InfiniteSampler(DATA, shuffle=True, seed=env.seed + env.rank))
