"""The pipelines behind the stored data in `data/`. That data names them, so they must stay as they are."""

import io
import os
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler


def loader(data, env, seed, **options):
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=seed)
    return DataLoader(data, 4, sampler=sampler, num_workers=env.num_workers, **options)


def seed_per_rank(env):
    return loader(range(24), env, env.seed + 100 * env.rank)


def long_seed_per_rank(env):
    return loader(range(50_000), env, env.seed + 100 * env.rank)


def sampler_per_rank(env):
    return DistributedSampler(range(640), env.world_size, env.rank, seed=env.rank)


class Drawn:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, self.draw()


def copied_generator(env):
    return loader(Drawn(random.Random(env.seed + env.rank).random), env, env.seed)


def unseeded(env):
    return loader(Drawn(lambda: os.urandom(4)), env, env.seed)


def from_a_set(env):
    return list(set("abcdefghijkl"))


class Forgetful:
    def __iter__(self):
        return iter(range(12))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def forgetful(env):
    return Forgetful()


def first_half(env):
    return DataLoader(torch.arange(24.0)[:16], 4)


def second_half(env):
    return DataLoader(torch.arange(24.0)[12:], 4)


def plain_samples(env):
    rows = [{"id": n, "image": np.full((2, 2), n), "boxes": [torch.ones(2) * n], "text": f"row {n}"} for n in range(8)]
    return loader(rows, env, env.seed)


class Record(dict):
    pass


class Items(list):
    pass


class Tagged(torch.Tensor):
    pass


def tagged(value, tag):
    value.tag = tag
    return value


def samples_with_attributes(env):
    """Snapshots of format 1 have no digest of these attributes, nor of the buffer's bytes or the frame's index."""
    import pandas

    return [
        {
            "record": tagged(Record(x=n), n),
            "items": tagged(Items([n, n + 1]), n),
            "tensor": tagged(torch.full((2,), n).as_subclass(Tagged), n),
            "buffer": tagged(io.BytesIO(bytes([n])), n),
            "frame": pandas.DataFrame({"a": [n, 2]}, index=[n, 9]),
            "series": pandas.Series([n, 2], name="s"),
        }
        for n in range(4)
    ]
