"""Correct pieces and shortcuts that the tests of the harness share."""

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from repro_loader.search.checking import investigate
from repro_loader.settings.options import Options


class Rows(Dataset):
    def __init__(self, length=24):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index, "x": torch.full((2,), float(index))}


def sharded(dataset, env, batch_size=4, shuffle=True, **options):
    sampler = DistributedSampler(dataset, env.data_world_size, env.data_rank, shuffle=shuffle, seed=env.seed)
    return DataLoader(dataset, batch_size, sampler=sampler, num_workers=env.num_workers, **options)


def worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Stream(IterableDataset):
    """Yields what `make(worker id, worker count)` gives."""

    def __init__(self, make):
        self.make = make

    def __getstate__(self):
        return {"make": cloudpickle.dumps(self.make)}

    def __setstate__(self, state):
        self.make = cloudpickle.loads(state["make"])

    def __iter__(self):
        return iter(self.make(*worker()))


def judge(target, *families, **options):
    """Run only some families of checks, by default at the quick profile."""
    return investigate(target, Options.parse({"profile": "quick", **options}), families)


def found(report):
    return {finding.name: finding.severity for finding in report.findings}


def check_named(report, name):
    return next(check for check in report.checks if check.name == name)
