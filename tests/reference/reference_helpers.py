"""Datasets and process plumbing for the tests of the reference package. Spawned children import this by name."""

import datetime
import multiprocessing
import os
import random
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset

# Reached only when a test is about to fail.
PATIENCE = 60
FORK = multiprocessing.get_context("fork")


def draw():
    return random.random(), float(np.random.random()), torch.rand((), dtype=torch.float64).item()


def add_noise(item):
    return item, draw()


def global_states():
    _, key, *rest = np.random.get_state()
    return random.getstate(), key.tolist(), rest, torch.get_rng_state().tolist()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def samples(loader):
    return [sample for batch in loader for sample in batch]


@contextmanager
def refused(kind, match):
    """Expect an error, and then stop the workers of the loader that raised it.

    The traceback holds the loader's iterator in a cycle. A later garbage collection would close that iterator's queues
    before it could stop its workers through them, and torch would wait five seconds for each.
    """
    # Spawned workers import this module, and need no pytest.
    import pytest

    with pytest.raises(kind, match=match) as caught:
        yield
    traceback.clear_frames(caught.tb)
    del caught


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("repro-loader-")]


class Noisy(Dataset):
    def __init__(self, size=24):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return add_noise(index)


class NoisyStream(IterableDataset):
    def __init__(self, size=12):
        self.size = size

    def __iter__(self):
        return map(add_noise, range(self.size))


class TellsEpoch(Dataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


class TellsEpochStream(IterableDataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 4)


def in_process_group(function, world_size, folder, patience=PATIENCE):
    """Return ``function(rank)`` from each rank of a real gloo group."""
    with ProcessPoolExecutor(world_size, FORK) as pool:
        ranks = [pool.submit(_run_rank, function, rank, world_size, folder) for rank in range(world_size)]
        return [rank.result(patience) for rank in ranks]


def _run_rank(function, rank, world_size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=PATIENCE),
    )
    try:
        result = function(rank)
        dist.barrier()
        return result
    finally:
        dist.destroy_process_group()
