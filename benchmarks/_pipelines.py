"""Pipelines for the benchmarks of the harness."""

from __future__ import annotations

import io
import multiprocessing
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, get_worker_info


class Numbers(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index


def correct(env, data=None, length: int = 24, **options):
    data = list(range(length)) if data is None else data
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, 4, sampler=sampler, num_workers=env.num_workers, **options)


def delivered_as_ready(env):
    return correct(env, in_order=False)


class Ticketed(Numbers):
    def __init__(self):
        self.served = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        with self.served.get_lock():
            self.served.value += 1
            return index, self.served.value


def shared_counter(env):
    return correct(env, Ticketed())


class Unguarded(Numbers):
    def __init__(self, section):
        self.section = section

    def __getitem__(self, index):
        with self.section:
            return index


def missing_lock(env):
    return correct(env, Unguarded(env.section("device")))


class Strided(Sampler):
    """Costs each rank no more than its own share."""

    def __init__(self, env, length):
        self.positions, self.length = (
            range(env.rank, -(-length // env.world_size) * env.world_size, env.world_size),
            length,
        )

    def __len__(self):
        return len(self.positions)

    def __iter__(self):
        return (position % self.length for position in self.positions)


def strided(env, length: int = 10**7):
    return Strided(env, length)


def small_strided(env, length: int = 24):
    return Strided(env, length)


class Millisecond(Dataset):
    """Each sample keeps a core busy for 1 ms."""

    def __init__(self, length, shape):
        self.length, self.values = length, torch.ones(shape)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass
        return self.values, index


def millisecond(env, length, shape):
    return DataLoader(Millisecond(length, shape), 32)


def indexed(env, length):
    sampler = DistributedSampler(range(length), env.world_size, env.rank, seed=env.seed)
    return DataLoader(range(length), 256, sampler=sampler, num_workers=env.num_workers)


class Lines(IterableDataset):
    def __init__(self, lines):
        self.lines = lines

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.lines[worker.id :: worker.num_workers] if worker else self.lines)


def streamed(env, length):
    return DataLoader(Lines(range(env.rank, length, env.world_size)), 256, num_workers=env.num_workers)


class Photos(Dataset):
    """As large as ImageNet's training set. Each sample decodes a 500x375 JPEG and crops it at random."""

    def __init__(self):
        from PIL import Image

        self.names = [f"n{index % 1000:08}/{index}.JPEG" for index in range(1_281_167)]
        noise = np.random.default_rng(0).integers(0, 256, (94, 125, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        from PIL import Image

        left, top, side = torch.randint(0, 75, (3,)).tolist()
        crop = Image.open(io.BytesIO(self.jpeg)).resize(
            (224, 224), box=(left, top, left + side + 224, top + side + 224)
        )
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 255, index % 1000


def photos(env):
    sampler = DistributedSampler(data := Photos(), env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, 64, sampler=sampler, num_workers=env.num_workers, pin_memory=True)
