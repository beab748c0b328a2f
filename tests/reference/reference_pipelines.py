"""Every piece in a pipeline, as a user would write it. No pipeline calls `set_epoch` or knows its framework."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, Subset

from repro_loader import reference as ref

SIZE, BATCH = 16, 2


def augment(number):
    return {"id": number, "noise": torch.randint(2**40, ()).item()}


class Photos(Dataset):
    def __init__(self, numbers=range(SIZE)):
        self.numbers = ref.PackedList(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return augment(self.numbers[index])


class Unsized:
    def __iter__(self):
        return iter(range(SIZE))


@dataclass(frozen=True)
class Setting:
    workers: int
    folder: object
    loader_type: type = DataLoader
    # accelerate and the Hugging Face Trainer split the data themselves, so the pipeline must not.
    split_by_framework: bool = False

    @property
    def replicas(self):
        if self.split_by_framework or not torch.distributed.is_initialized():
            return {"num_replicas": 1, "rank": 0}
        return {"num_replicas": torch.distributed.get_world_size(), "rank": torch.distributed.get_rank()}

    @property
    def options(self):
        return {"num_workers": self.workers, "persistent_workers": self.workers > 0}

    def loader(self, dataset, batch_size=BATCH, **options):
        return self.loader_type(dataset, batch_size, **self.options, **options)

    def locked(self, dataset):
        return ref.LockedDataset(dataset, ref.SharedLock("disk", directory=self.folder))


def halves():
    return Photos(range(SIZE // 2)), Photos(range(SIZE // 2, SIZE))


def distributed_sampler(setting):
    dataset = ref.SeededDataset(Photos())
    return setting.loader(dataset, sampler=ref.DistributedSampler(dataset, **setting.replicas))


def elastic_sampler(setting):
    dataset = setting.locked(ref.SeededDataset(Photos()))
    return setting.loader(dataset, sampler=ref.ElasticSampler(dataset, **setting.replicas))


def mixed_sampler(setting):
    dataset = ConcatDataset([ref.SeededDataset(half, seed=seed) for seed, half in enumerate(halves())])
    # One replica has room for one member only.
    members = dataset.datasets if setting.replicas["num_replicas"] == 2 else [dataset]
    ratios = [1 / len(members)] * len(members)
    return setting.loader(dataset, sampler=ref.MixedBatchDistributedSampler(members, ratios, **setting.replicas))


def nested_under_torchs_sampler(setting):
    first, second = (ref.SeededDataset(half, seed=seed) for seed, half in enumerate(halves()))
    dataset = ConcatDataset([Subset(first, range(SIZE // 2)), second])
    sampler = torch_data.DistributedSampler(dataset, **setting.replicas, shuffle=False)
    return setting.loader(dataset, sampler=sampler)


def batch_sampler(setting):
    dataset = ref.SeededDataset(Photos())
    batches = BatchSampler(ref.DistributedSampler(dataset, **setting.replicas), BATCH, drop_last=True)
    return setting.loader(dataset, 1, batch_sampler=batches)


def fixed_workers(setting):
    sampler = ref.DistributedSampler(Photos(), **setting.replicas)
    return ref.FixedWorkerLoader(Photos(), BATCH, sampler=sampler, **setting.options)


def seed_worker(setting):
    sampler = ref.DistributedSampler(Photos(), **setting.replicas)
    return setting.loader(Photos(), sampler=sampler, worker_init_fn=ref.seed_worker)


def streams(setting):
    numbers = ref.ShardedStream(setting.locked(Unsized()), **setting.replicas, batch_size=BATCH)
    return setting.loader(ref.SeededStream(numbers, augment, key=operator.index))


def sized_stream(setting):
    numbers = ref.ShardedStream(range(SIZE), **setting.replicas, batch_size=BATCH)
    return setting.loader(ref.SeededStream(numbers, augment, key=operator.index))


def run_once(setting):
    stages = partial(ref.ShardedStream, batch_size=BATCH), partial(ref.SeededStream, transform=augment, key=int)
    return ref.RunOnceLoader(range(SIZE), *stages, batch_size=BATCH, num_workers=setting.workers)


@dataclass(frozen=True)
class Pipeline:
    build: Callable
    prefetched: bool = False
    shuffles: bool = True
    # Draws that belong to a worker start over after a resume in mid-epoch, and differ with the layout.
    draws_belong_to_samples: bool = True
    # A pipeline that would draw from the trainer's generators, or race for them, needs workers.
    needs_workers: bool = False
    # Each worker costs a fork, so there are two only where workers take different roles.
    workers: int = 1


PIPELINES = {
    "DistributedSampler": Pipeline(distributed_sampler),
    "ElasticSampler": Pipeline(elastic_sampler),
    "MixedBatchDistributedSampler": Pipeline(mixed_sampler),
    "nested": Pipeline(nested_under_torchs_sampler, shuffles=False),
    "BatchSampler": Pipeline(batch_sampler),
    "FixedWorkerLoader": Pipeline(fixed_workers, draws_belong_to_samples=False, workers=2),
    "seed_worker": Pipeline(seed_worker, draws_belong_to_samples=False, needs_workers=True),
    "streams": Pipeline(streams, shuffles=False, workers=2),
    "sized stream": Pipeline(sized_stream, shuffles=False),
    "Prefetcher": Pipeline(distributed_sampler, prefetched=True, needs_workers=True),
    "RunOnceLoader": Pipeline(run_once, shuffles=False, workers=2),
}
