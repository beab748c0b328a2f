"""One pipeline with three bugs, to show the page: repro-loader check three_bugs.py:build --html report.html"""

import time

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from repro_loader import section


class Archive(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        with section("tape drive"):  # it serves one reader at a time, and nothing locks it
            time.sleep(0.002)
        return torch.tensor(index)


def build(env):
    if torch.cuda.is_available():
        torch.cuda.set_device(0)  # every rank picks the first GPU
    data = Archive()
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed + env.rank)  # ranks shuffle apart
    return DataLoader(data, batch_size=4, sampler=sampler, num_workers=env.num_workers, pin_memory=True)
