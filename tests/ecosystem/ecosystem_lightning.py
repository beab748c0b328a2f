"""Lightning's seeding, with the loader set up as its Trainer and Fabric do it."""

import random
from functools import partial

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.fabric import seed_everything
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index, np.random.normal() + random.random()


def loader(env, worker_init_fn):
    seed_everything(env.seed, workers=True, verbose=False)
    sampler = DistributedSampler(Noisy(), env.world_size, env.rank, seed=env.seed)
    return DataLoader(
        Noisy(), batch_size=4, sampler=sampler, num_workers=env.num_workers, worker_init_fn=worker_init_fn
    )


def seeded_workers(env):
    return loader(env, partial(pl_worker_init_function, rank=env.rank))


def reseed(seed, worker_id):
    seed_everything(seed, verbose=False)


def seed_everything_in_each_worker(env):
    return loader(env, partial(reseed, env.seed))


class Numbers(LightningDataModule):
    def __init__(self, workers, *, keeps_a_share=False):
        super().__init__()
        self.workers, self.keeps_a_share = workers, keeps_a_share

    def setup(self, stage):
        share = slice(self.trainer.global_rank, None, self.trainer.world_size) if self.keeps_a_share else slice(None)
        self.rows = torch.arange(48)[share]

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=4, shuffle=True, num_workers=self.workers)


def data_module(env):
    return Numbers(env.num_workers)


def data_module_split_twice(env):
    """The Trainer adds a DistributedSampler of its own."""
    return Numbers(env.num_workers, keeps_a_share=True)
