"""Hugging Face datasets, map-style and streaming, built in memory."""

from functools import partial

import numpy as np
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler


def table():
    return Dataset.from_dict({"id": list(range(48)), "value": [index / 2 for index in range(48)]})


def map_loader(env, data):
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, batch_size=4, sampler=sampler, num_workers=env.num_workers)


def map_style(env):
    return map_loader(env, table().with_format("torch"))


def add_noise(rng, rows):
    return {**rows, "value": [value + rng.normal() for value in rows["value"]]}


def transform_with_own_generator(env):
    return map_loader(env, table().with_transform(partial(add_noise, np.random.default_rng(env.seed + env.rank))))


def stream_loader(env, seed):
    stream = table().to_iterable_dataset(num_shards=12).shuffle(seed=seed, buffer_size=4)
    return DataLoader(
        split_dataset_by_node(stream, env.rank, env.world_size), batch_size=4, num_workers=env.num_workers
    )


def streaming(env):
    return stream_loader(env, env.seed)


def stream_shuffled_per_rank(env):
    return stream_loader(env, env.seed + env.rank)
