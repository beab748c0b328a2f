"""One iteration of a sampler."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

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


class Pass:
    """It counts by blocks, so that handing out an index runs no Python code.

    A framework may call ``set_epoch`` while a pass is open. That ends the current block early, so the pass runs
    code again, and can act, if it is ever read on.
    """

    def __init__(self) -> None:
        self.finished = False
        self._indices: list[int] = []
        self._block: Iterator[int] = iter(())
        self._block_end = 0
        self._interrupted = False
        self._outdated_in_thread: int | None = None

    @property
    def handed_out(self) -> int:
        return self._block_end - operator.length_hint(self._block)

    def interrupt(self, *, outdated: bool) -> None:
        """Note that the sampler has left this pass and, if ``outdated``, has another epoch or position now."""
        self._interrupted = True
        if outdated:
            self._outdated_in_thread = threading.get_ident()
        if unread := operator.length_hint(self._block):
            del self._indices[-unread:]
            self._block_end -= unread

    def blocks(self, on_read: Callable[[Pass], tuple[Share, Permutation | None]]) -> Iterator[Iterator[int]]:
        """Yield the share in blocks. ``on_read`` is called at the start, and on going on after an interruption."""
        # A pass that has handed out nothing can still be of any epoch.
        self._interrupted, self._outdated_in_thread = False, None
        share, permutation = on_read(self)
        while self._block_end < share.length:
            end = min(self._block_end + _BLOCK, share.length)
            steps = np.arange(self._block_end, end, dtype=np.uint64)
            # Padding wraps round to the start of the order, as many times as it takes.
            positions = (steps * np.uint64(share.stride) + np.uint64(share.first)) % np.uint64(share.size)
            indices = positions if permutation is None else permutation(positions)
            self._indices = (indices + np.uint64(share.offset)).tolist()
            self._block, self._block_end = iter(self._indices), end
            yield self._block
            if self._interrupted and self._block_end < share.length:
                self._go_on(on_read)
        self.finished = True

    def _go_on(self, on_read: Callable[[Pass], object]) -> None:
        self._interrupted = False
        if self._outdated_in_thread is None:
            on_read(self)
        # A prefetching thread may still be reading ahead in a pass that the loop has left.
        elif self._outdated_in_thread == threading.get_ident():
            raise RuntimeError(
                "a pass over the sampler began before set_epoch or load_state_dict changed its epoch or position, "
                "and would go on in the old order. Make that call before iter(loader), and before a "
                "StatefulDataLoader's first state_dict()"
            )
