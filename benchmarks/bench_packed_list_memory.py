"""Memory for a million dicts that every worker reads: in a PackedList, or in a list."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from repro_loader.reference import PackedList

from ._memory import compare


class ReadsEveryRecord(IterableDataset[int]):
    """Stands for a long-lived worker, which a shuffled sampler sooner or later sends to every page."""

    def __init__(self, records: Iterable[dict[str, Any]]) -> None:
        self.records = records

    def __iter__(self) -> Iterator[int]:
        yield from itertools.repeat(sum(record["id"] + len(record["path"]) for record in self.records))


def build(container: Callable[..., Any], workers: int, size: int) -> Iterable[Any]:
    records = container({"id": i, "path": f"images/{i:09}.jpg", "label": i % 1000} for i in range(size))
    return DataLoader(ReadsEveryRecord(records), batch_size=None, num_workers=workers)


if __name__ == "__main__":
    # A full collection after a fork copies the imported modules' objects, which would be counted as data.
    gc.freeze()
    compare({"list": partial(build, list), "PackedList": partial(build, PackedList)}, 10**6, judged="PackedList")
