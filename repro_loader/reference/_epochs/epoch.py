"""The epoch of one pass, and a cell that carries it from a rank to its persistent workers."""

from __future__ import annotations

import enum
import multiprocessing
import os
import weakref
from typing import Any, NamedTuple

from .._shared_bytes import SharedBytes

# No run has so many epochs, so a repeat's key is no other epoch's.
_REPEAT_SHIFT = 40
# This is above every bit of a count of repeats.
_PART_SHIFT = 88


class Origin(enum.IntEnum):
    # Nothing named an epoch, so passes were counted. The program's own datasets are not told of such a number.
    COUNTED = 1
    # A sampler, a loader or a framework named it.
    NAMED = 2
    # The program called set_epoch on this very piece.
    SET = 3


class Epoch(NamedTuple):
    number: int
    origin: Origin = Origin.NAMED
    # This tells passes of one number apart, so that each draws afresh.
    repeat: int = 0

    @property
    def key(self) -> int:
        """Return what seeds are made from."""
        return self.number + (self.repeat << _REPEAT_SHIFT)

    def later_part(self, part: int) -> Epoch:
        """Return the epoch for a part of this pass whose draws start over, and must not be those of part 0."""
        return self._replace(repeat=self.repeat + (part << _PART_SHIFT))


UNTOLD = Epoch(0, Origin.COUNTED)


class EpochCell:
    """An epoch that a rank writes and its workers read.

    Ranks that got the object from one parent move through epochs at their own pace, so each takes memory of its
    own before it writes or starts workers.
    """

    def __init__(self) -> None:
        self._use(SharedBytes.zeros(8 * len(Epoch._fields)), owner=os.getpid())

    def get(self) -> Epoch | None:
        number, origin, repeat = self._words
        return Epoch(number, Origin(origin), repeat) if origin else None

    def set(self, epoch: Epoch | None) -> None:
        self._take_ownership()
        number, origin, repeat = epoch or (0, 0, 0)
        self._words[0], self._words[2], self._words[1] = number, repeat, origin

    def _use(self, memory: SharedBytes, owner: int | None) -> None:
        self._memory, self._owner = memory, owner
        self._words = memory.array.data.cast("q")
        _living.add(self)

    def _take_ownership(self) -> None:
        if self._owner != os.getpid():
            self._use(self._memory.shared_copy(), owner=os.getpid())

    def _before_starting_a_child(self) -> None:
        # Workers are daemons, and must keep following their rank.
        if not multiprocessing.current_process().daemon:
            self._take_ownership()

    def __getstate__(self) -> dict[str, Any]:
        self._before_starting_a_child()
        return {"_memory": self._memory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._use(state["_memory"], owner=None)


_living: weakref.WeakSet[EpochCell] = weakref.WeakSet()


def _before_fork() -> None:
    for cell in list(_living):
        cell._before_starting_a_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
