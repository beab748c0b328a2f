"""A broken and a fixed pipeline for each of the four assertions.

Check any of them yourself: repro-loader check examples/demo/pipelines.py:photos_broken
"""

import multiprocessing
import queue
import threading
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from repro_loader.reference import Prefetcher, SeededDataset, ShardedStream

PHOTOS = Path(__file__).parent / "photos"


def sharded_loader(dataset, env):
    sampler = DistributedSampler(dataset, env.world_size, env.rank, seed=env.seed)
    return DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=env.num_workers)


# Deterministic output: random crops of JPEG files


class Photos(Dataset):
    def __init__(self):
        self.files = sorted(PHOTOS.glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def corner(self):
        return np.random.default_rng().integers(16, size=2)  # no seed reaches this generator

    def __getitem__(self, index):
        left, top = self.corner()
        with Image.open(self.files[index]) as photo:
            crop = np.array(photo.crop((left, top, left + 32, top + 32)))
        return {"file": self.files[index].name, "image": torch.from_numpy(crop)}


class SeedablePhotos(Photos):
    def corner(self):
        return np.random.randint(16, size=2)


def photos_broken(env):
    return sharded_loader(Photos(), env)


def photos_fixed(env):
    return sharded_loader(SeededDataset(SeedablePhotos(), seed=env.seed), env)


# Exclusive sections: a tape drive that serves one reader at a time


class Tape(Dataset):
    def __init__(self, lock, section):
        self.lock, self.section = lock, section

    def __len__(self):
        return 24

    def __getitem__(self, index):
        with self.lock, self.section:
            return index


def tape_broken(env):
    return sharded_loader(Tape(multiprocessing.Lock(), env.section("tape")), env)  # each rank makes its own


def tape_fixed(env):
    return sharded_loader(Tape(env.lock("tape"), env.section("tape")), env)


# Shard coverage: a stream of log lines

LINES = [f"line {number}" for number in range(48)]


class Log(IterableDataset):
    def __init__(self, rank, world_size):
        self.lines = LINES[rank::world_size]

    def __iter__(self):
        return iter(self.lines)  # every worker yields all of them


def log_broken(env):
    return DataLoader(Log(env.rank, env.world_size), batch_size=2, num_workers=env.num_workers)


def log_fixed(env):
    return DataLoader(ShardedStream(LINES, batch_size=2), batch_size=2, num_workers=env.num_workers)


# Pinning: a background thread that pins ahead of the training step


class HomemadePrefetcher:
    def __init__(self, loader):
        self.loader, self.sampler = loader, loader.sampler

    def _fill(self, batches, ready):
        for (features,) in batches:
            # A new thread starts on device 0, whichever device its rank has selected.
            ready.put(features.pin_memory() if torch.cuda.is_available() else features)
        ready.put(None)

    def __iter__(self):
        ready = queue.Queue(maxsize=2)
        threading.Thread(target=self._fill, args=(iter(self.loader), ready), name="prefetch", daemon=True).start()
        while (batch := ready.get()) is not None:
            yield batch


def prefetch_broken(env):
    return HomemadePrefetcher(sharded_loader(TensorDataset(torch.arange(48.0).reshape(24, 2)), env))


def prefetch_fixed(env):
    return Prefetcher(sharded_loader(TensorDataset(torch.arange(48.0).reshape(24, 2)), env))
