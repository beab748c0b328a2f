"""Resolve an index through `Subset` and `ConcatDataset` to a position in the datasets underneath."""

from __future__ import annotations

import operator
from bisect import bisect_right
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset


class Resolver:
    """Positions count through all the underlying datasets, one after another."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._inner: list[Resolver] = []
        if isinstance(dataset, Subset):
            self._inner = [Resolver(dataset.dataset)]
        elif isinstance(dataset, ConcatDataset):
            self._inner = [Resolver(member) for member in dataset.datasets]
        # A ConcatDataset has measured its members already.
        self._starts = [0, *accumulate(inner.total() for inner in self._inner[:-1])]

    @property
    def is_nested(self) -> bool:
        return bool(self._inner)

    def parts(self) -> list[int]:
        if self._inner:
            return [length for inner in self._inner for length in inner.parts()]
        return [len(self._dataset) if hasattr(self._dataset, "__len__") else 0]

    def total(self) -> int:
        return sum(self.parts())

    def members(self) -> list[list[int]]:
        """Return `[number, first, end]` for each member of an outermost ConcatDataset that is not empty."""
        if not isinstance(self._dataset, ConcatDataset):
            return []
        spans = enumerate(zip(self._starts, self._inner, strict=True))
        return [[number, first, first + inner.total()] for number, (first, inner) in spans if len(inner._dataset)]

    def position(self, index: Any) -> int | None:
        """Return None for a key that is no plain index."""
        try:
            index = operator.index(index)
            if isinstance(self._dataset, Subset):
                return self._inner[0].position(self._dataset.indices[index])
            if index < 0:
                return None
            if isinstance(self._dataset, ConcatDataset):
                ends = self._dataset.cumulative_sizes
                member = bisect_right(ends, index)
                inner = self._inner[member].position(index - (ends[member - 1] if member else 0))
                return None if inner is None else self._starts[member] + inner
        except (TypeError, LookupError):
            return None
        return int(index)

    def all_positions(self, indices: Any) -> list[int] | None:
        """Like `positions`, but None unless each is a plain index."""
        if not self._inner and type(indices) is list and {*map(type, indices)} == {int} and min(indices) >= 0:
            return indices  # the usual case, of which an epoch may have millions
        found = self.positions(indices)
        return None if None in found else cast("list[int]", found)

    def positions(self, indices: Any) -> list[int | None]:
        """Resolve one index, or a batch of them."""
        return [self.position(index) for index in indices] if is_several(indices) else [self.position(indices)]


def whole_number(value: Any) -> int | None:
    """Return None for anything but one integer that could be an index. This runs none of the user's code."""
    kind = type(value)
    if kind is torch.Tensor:
        return int(value) if value.dtype is torch.int64 and not value.ndim and value.is_cpu else None
    return int(value) if (kind is int or issubclass(kind, np.integer)) and -(2**63) <= value < 2**63 else None


def is_several(indices: Any) -> bool:
    return isinstance(indices, (list, range)) or getattr(indices, "ndim", 0) == 1
