"""One iteration of a sampler."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._epochs.epoch import UNTOLD, Epoch
from .._random.permutation import Permutation

# Large enough to hide NumPy's cost per call, small enough to stay in cache and give the first index at once.
_BLOCK = 8192


class Share(NamedTuple):
    """A rank's part of an epoch: ``length`` positions in the order of ``size`` samples that begin at ``offset``."""

    size: int
    first: int
    stride: int
    length: int
    offset: int = 0


@dataclass
class Pass:
    """Where a sampler stands: in a pass that has begun, or before one that a loaded state describes.

    It counts by blocks, so that handing out an index runs no Python code.
    """

    epoch: Epoch = UNTOLD
    start: int = 0
    # Whether its start is from a state, whether a loader restored that, and whether that loader had seen the end.
    is_loaded: bool = False
    is_restored: bool = False
    was_over: bool = False
    counts_prefetched: bool = False
    has_begun: bool = False
    # The framework's number for it, and how many indices make it whole.
    count: int | None = None
    length: int = 0
    _indices: list[int] = field(default_factory=list)
    _block: Iterator[int] = field(default_factory=lambda: iter(()))
    _block_end: int = 0

    @property
    def handed_out(self) -> int:
        return self._block_end - operator.length_hint(self._block)

    @property
    def is_finished(self) -> bool:
        return self.handed_out >= self.length and self.has_begun

    def interrupt(self) -> None:
        """End the current block early, so that the pass runs code again if it is ever read on."""
        if unread := operator.length_hint(self._block):
            del self._indices[-unread:]
            self._block_end -= unread

    def blocks(self, share: Share, order: Permutation | None, go_on: Callable[[Pass], None]) -> Iterator[Iterator[int]]:
        while self._block_end < share.length:
            if self._block_end:
                go_on(self)
            end = min(self._block_end + _BLOCK, share.length)
            steps = np.arange(self._block_end, end, dtype=np.uint64)
            # Padding wraps round to the start of the order, as many times as it takes.
            positions = (steps * np.uint64(share.stride) + np.uint64(share.first)) % np.uint64(share.size)
            indices = positions if order is None else order(positions)
            self._indices = (indices + np.uint64(share.offset)).tolist()
            self._block, self._block_end = iter(self._indices), end
            yield self._block
