"""Memory for 256 MB of chunks that every worker reads: loaded once and broadcast, or loaded by each worker."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from repro_loader.reference import RunOnceLoader

from ._measure import MB
from ._memory import compare

CHUNKS = 8


def load_chunks(size: int) -> Iterator[Any]:
    for number in range(CHUNKS):
        yield np.full(size // CHUNKS, number + 1, np.uint8)


def read_and_hold(chunks: Iterable[Any]) -> Iterator[int]:
    held = list(chunks)
    yield from itertools.repeat(sum(int(chunk.sum()) for chunk in held))


class LoadedByEveryWorker(IterableDataset[int]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        return read_and_hold(load_chunks(self.size))


def naive(workers: int, size: int) -> Iterable[Any]:
    return DataLoader(LoadedByEveryWorker(size), batch_size=None, num_workers=workers)


def run_once(workers: int, size: int) -> Iterable[Any]:
    return RunOnceLoader(partial(load_chunks, size), read_and_hold, batch_size=None, num_workers=workers)


if __name__ == "__main__":
    compare({"naive": naive, "RunOnceLoader": run_once}, 256 * MB, judged="RunOnceLoader")
