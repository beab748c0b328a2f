"""The sampler for a fixed number of ranks."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch

from .._arguments import TAILS, Tail, length, require_choice
from .base import ResumableSampler, require_a_full_round, share_of
from .passes import Share


class Dealer(ResumableSampler):
    """A ``DistributedSampler`` that does not derive from torch's, so that Lightning splits it as any other."""

    _KIND = "DistributedSampler"

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        *,
        tail: Tail = "pad",
    ) -> None:
        self._size = length("dataset", dataset)
        require_choice("tail", tail, TAILS)
        self.tail = tail
        super().__init__([dataset], num_replicas, rank, shuffle, seed)
        if self._place is not None:
            self._settle()

    def _settle(self) -> None:
        require_a_full_round(self._size, self.num_replicas, self.tail)
        super()._settle()

    def _share(self, start: int) -> Share:
        total = share_of(self._size, self.num_replicas, self.rank, self.tail)
        first = start * self.num_replicas + self.rank
        return Share(self._size, first, self.num_replicas, max(total - start, 0))

    def _settings(self) -> dict[str, Any]:
        return {"size": self._size, "num_replicas": self.num_replicas, "tail": self.tail}

    def _last_position(self) -> int:
        return share_of(self._size, self.num_replicas, 0, self.tail)


class DistributedSampler(Dealer, torch.utils.data.DistributedSampler[int]):
    """Deal one order out to the ranks in turn. Five unshuffled samples on three ranks::

                 tail="pad"   tail="drop"   tail="exact"
        rank 0      0 3           0             0 3
        rank 1      1 4           1             1 4
        rank 2      2 0           2             2

    ``exact`` is for evaluation: its uneven ranks would hang a collective in each step. A shuffling sampler that
    spans the process group takes rank 0's seed, so that rank must construct it too.
    """
