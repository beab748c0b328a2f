"""The sampler that can resume on another number of ranks."""

from __future__ import annotations

import numbers
from collections.abc import Sized
from typing import Any

import torch

from .._arguments import INT64_MAX, Tail, integer
from .base import share_of
from .distributed import Dealer
from .passes import Share


class ElasticSampler(Dealer, torch.utils.data.DistributedSampler[int]):
    """Deal one order out to any number of ranks, and resume it in mid-epoch on any other number.

    The state is a position in the global order, so it assumes that all ranks have consumed equally many samples,
    as they have after a synchronous step. Save it on rank 0 and load it on every rank. What remains is dealt out
    afresh, and ``tail`` applies to its last round as in ``DistributedSampler``. ``dataset`` may be a sample count.
    Memory and the time to resume do not depend on that count.
    """

    _KIND = "ElasticSampler"

    def __init__(
        self,
        dataset: Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        *,
        tail: Tail = "pad",
    ) -> None:
        samples: Any = dataset
        if isinstance(dataset, numbers.Number):
            samples = range(integer("dataset", dataset, 0, INT64_MAX))
        super().__init__(samples, num_replicas, rank, shuffle, seed, tail=tail)

    def _share(self, start: int) -> Share:
        remaining = share_of(self._size - start, self.num_replicas, self.rank, self.tail)
        return Share(self._size, start + self.rank, self.num_replicas, remaining)

    def _settings(self) -> dict[str, Any]:
        return {"size": self._size}

    def _position_after(self, start: int, consumed: int) -> int:
        return min(start + consumed * self.num_replicas, self._size)

    def _last_position(self) -> int:
        return self._size
