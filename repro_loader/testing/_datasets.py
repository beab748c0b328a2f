"""Small correct datasets whose samples say who they are, for testing samplers, wrappers and loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from repro_loader.settings.parsing import checked, whole


class NumberedDataset(Dataset[dict[str, Any]]):
    """Sample `i` is `{"id": i, "x": a float tensor of `shape`}`. Its values depend on `i` alone."""

    def __init__(self, size: int = 24, *, shape: Sequence[int] = (4,)) -> None:
        self.size: int = checked("size", size, whole(0, 2**63 - 1))
        self.shape = tuple(checked("shape", length, whole(0, 2**31)) for length in shape)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < self.size:
            raise IndexError(f"index {index} is outside a dataset of {self.size} samples")
        count = torch.Size(self.shape).numel()
        return {"id": int(index), "x": (torch.arange(count) / max(1, count) + float(index)).reshape(self.shape)}


class NumberedStream(IterableDataset[dict[str, Any]]):
    """The samples of `NumberedDataset`, dealt out over ranks and workers.

    With `sharded=False` every reader gets them all, which suits a test of your own sharding.
    """

    def __init__(self, size: int = 24, *, shape: Sequence[int] = (4,), sharded: bool = True) -> None:
        self._samples, self._sharded = NumberedDataset(size, shape=shape), sharded
        self._place = _place_in_group((0, 1))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_place": _place_in_group(self._place)}  # a spawned worker has no process group

    def __iter__(self) -> Iterator[dict[str, Any]]:
        indices = range(len(self._samples))
        if self._sharded:
            rank, ranks = _place_in_group(self._place)
            worker = get_worker_info()
            indices = indices[rank::ranks][worker.id :: worker.num_workers] if worker else indices[rank::ranks]
        return map(self._samples.__getitem__, indices)


def _place_in_group(otherwise: tuple[int, int]) -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else otherwise
