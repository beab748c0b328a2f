"""The samplers that deal one dataset out to all ranks."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from .._arguments import INT64_MAX, integer
from .base import Dealer, require_a_full_round, share_of
from .progress import Share


class DistributedSampler(Dealer, torch.utils.data.DistributedSampler[int]):
    """Deal one order out to the ranks in turn. Five unshuffled samples on three ranks::

                 tail="pad"   tail="drop"   tail="exact"
        rank 0      0 3           0             0 3
        rank 1      1 4           1             1 4
        rank 2      2 0           2             2

    ``exact`` is for evaluation: its uneven ranks would hang a collective in each step. A shuffling sampler that
    spans the process group takes rank 0's seed, so that rank must construct it too.
    """


class ElasticSampler(Dealer, torch.utils.data.DistributedSampler[int]):
    """Deal one order out to any number of ranks, and resume it in mid-epoch on any other number.

    The state is a position in the global order, so it assumes that all ranks have consumed equally many samples,
    as they have after a synchronous step. Save it on rank 0 and load it on every rank. What remains is dealt out
    afresh, and ``tail`` applies to its last round as in ``DistributedSampler``. ``dataset`` may be a sample count.
    Memory and the time to resume do not depend on that count.
    """

    _KIND = "ElasticSampler"

    def _members(self, dataset: Any) -> dict[str, Any]:
        is_count = isinstance(dataset, numbers.Number)
        return {"dataset": range(integer("dataset", dataset, 0, INT64_MAX)) if is_count else dataset}

    def _share(self, start: int) -> Share:
        remaining = share_of(self._sizes[0] - start, self.num_replicas, self.rank, self.tail)
        return Share(self._sizes[0], start + self.rank, self.num_replicas, remaining)

    def _settings(self) -> dict[str, Any]:
        return {"size": self._sizes[0]}

    def _position_after(self, start: int, consumed: int) -> int:
        return min(start + consumed * self.num_replicas, self._sizes[0])

    def _last_position(self) -> int:
        require_a_full_round(self._sizes[0], self.num_replicas, self.tail)
        return self._sizes[0]
