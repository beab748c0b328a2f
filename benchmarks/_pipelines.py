"""Small pipelines for the benchmarks of the harness."""

from __future__ import annotations

import multiprocessing

from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler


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
