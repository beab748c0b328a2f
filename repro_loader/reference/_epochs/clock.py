"""An epoch, what a piece has been told of it, and what the piece refuses when that is too little."""

from __future__ import annotations

import enum
import multiprocessing
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from .._frameworks import Reader
from .._ranks import has_other_ranks
from .._shared_bytes import SharedBytes
from . import repeats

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

    It moves into shared memory before a child starts. Ranks that got it from one parent move through epochs at their
    own pace, so each takes memory of its own before it writes or starts workers.
    """

    def __init__(self) -> None:
        self._use(SharedBytes(np.zeros(8 * len(Epoch._fields), np.uint8)), owner=None)

    def get(self) -> Epoch | None:
        number, origin, repeat = self._words
        return Epoch(number, Origin(origin), repeat) if origin else None

    def set(self, epoch: Epoch | None) -> None:
        if self._owner is not None:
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

    def __getstate__(self) -> SharedBytes:
        if self._owner is None:
            self._take_ownership()
        return self._memory

    def __setstate__(self, memory: SharedBytes) -> None:
        self._use(memory, owner=0)  # No process has this id.


_living: weakref.WeakSet[EpochCell] = weakref.WeakSet()


def claim_cells() -> None:
    """Call this before a child starts. Workers are daemons, and must keep following their rank."""
    for cell in () if multiprocessing.current_process().daemon else list(_living):
        cell._take_ownership()


class Clock:
    """``seed`` is None unless the piece's samples depend on the epoch. ``shuffles`` says that their order does too."""

    def __init__(self, name: str, seed: int | None, *, shuffles: bool = False) -> None:
        self.name, self.seed, self.draws, self.shuffles = name, seed, seed is not None, shuffles
        # It holds the program's own epoch or, until there is one, that of a sampler or loader built over the piece.
        self.cell = EpochCell()
        self.datasets_seen = 0
        # The pass in which the piece has last read its epoch, unless it has been told one since.
        self.read_in: object = None
        # What the program has named since the last pass, and the loop's number in the pass after that.
        self._calls: list[int] = []
        self._set_at: int | None = None
        self._accelerates_call: object = None
        # Some launchers run the whole training function in a thread other than the main one.
        self._trainers_thread = threading.get_ident()

    @property
    def own(self) -> Epoch | None:
        epoch = self.cell.get()
        return epoch if epoch is not None and epoch.origin is Origin.SET else None

    def set(self, number: int) -> None:
        self.cell.set(Epoch(number, Origin.SET))
        self._calls = [*(each for each in self._calls[-2:] if each != number), number]
        self._set_at, self.read_in, self._trainers_thread = None, None, threading.get_ident()
        repeats.doubts.pop(self, None)

    def begin_pass(self) -> None:
        self._calls, self._accelerates_call = [], None

    def follow(self, epoch: Epoch) -> None:
        if self.own is None:
            self.cell.set(epoch)

    def hear_count(self, count: int, progress: object) -> None:
        """Take the call with which accelerate begins a pass.

        It also hands on a call of the prepared loader's ``set_epoch``, as the ``Trainer`` makes in every epoch. So a
        number other than the count wins, and of two calls with no pass between them, the first was handed on.
        """
        own, calls = self.own, self._calls
        if others := [number for number in calls if number != count]:
            self.set(others[-1])
        elif self._accelerates_call == (count, progress):
            self.set(count)
        elif not calls and own is not None and 0 < own.number == self._set_at:
            # The program has set the count once, and that goes on by itself.
            self.cell.set(None)
        self._calls, self._accelerates_call = [], None if calls else (count, progress)

    def require_own_epoch_to_move(self, loops_number: int, reader: Reader) -> None:
        """Raise if the program set the epoch once and the loop has moved on. For evaluation, 0 is meant to stay."""
        if self._set_at is None:
            self._set_at = loops_number
        if (own := self.own) is None or not self.draws or loops_number <= self._set_at:
            return
        if own.number:
            raise RuntimeError(
                f"{self.name} is still in epoch {own.number}, as its own set_epoch was told, while the loop has "
                f"reached epoch {loops_number}, so it would repeat its draws. Call set_epoch in every epoch, or never"
            )
        repeats.doubt(self, reader, is_repeat=True)

    def require_countable(self, *, can_be_saved: bool) -> None:
        if self.shuffles and has_other_ranks():
            reason = "a pass that only one rank has made would put the ranks' orders out of step"
        elif self.draws and can_be_saved:
            reason = "a StatefulDataLoader would not save a count of passes"
        else:
            return
        raise RuntimeError(
            f"{self.name} is being read again, but nothing has told it a new epoch, and {reason}. Call its set_epoch "
            "before every epoch, or set_epoch(0) once if the draws are meant to stay"
        )

    def require_trainers_thread(self) -> None:
        """Raise if the piece would seed the global generators, which all threads share, from a background thread."""
        if (thread := threading.current_thread()) is threading.main_thread():
            return
        if thread.ident != self._trainers_thread or thread.name.startswith("repro-loader-"):
            raise RuntimeError(
                f"{self.name} would seed the global generators in the background thread {thread.name!r}, so it and the "
                "trainer would spoil each other's draws. Give the loader num_workers of 1 or more and, in a "
                "RunOnceLoader, make it a stage and not the source"
            )
