"""How a piece gets the epoch of a pass. The first of these decides:

1. the program's call of the piece's own ``set_epoch``;
2. the reference sampler of the loader that reads it;
3. the framework's count, or the epoch of torch's ``DistributedSampler``;
4. the latest epoch of a reference sampler or loader that was built over it;
5. the number of passes that there have been over the same outermost dataset.

The choice is made once for a pass, in the rank, and then belongs to that pass.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from .._frameworks.reader import Reader
from .._ranks import has_other_ranks
from .epoch import Epoch, EpochCell, Origin
from .repeats import RepeatGuard


class Leader:
    """A sampler, whose epoch is also that of the pieces that are read through it."""

    # It gets the epoch of each pass before the first index is handed out.
    _announced: EpochCell
    # Whether a Prefetcher reads it ahead of the loop.
    _is_prefetched = False

    def _next_position(self, reader: Reader) -> tuple[Epoch, int]:
        """Return the epoch and the start of the pass that ``reader`` is about to begin, and change nothing."""
        raise NotImplementedError


def leader_of(reader: Reader) -> Leader | None:
    return next((part for part in reader.samplers if isinstance(part, Leader)), None)


def count_of(reader: Reader) -> int | None:
    """Return the framework's number or else that of a sampler which keeps one, as torch's does."""
    samplers = (part for part in reader.samplers if hasattr(part, "set_epoch") and not hasattr(part, "__getitem__"))
    numbers = (reader.count, *(getattr(part, "epoch", None) for part in samplers))
    return next((number for number in numbers if isinstance(number, int)), None)


def next_epoch(latest: Epoch | None, number: int | None, reader: Reader) -> Epoch:
    """Return an epoch that draws afresh after ``latest``, with the loop's ``number`` if it has one."""
    origin = Origin.NAMED if number or reader.has_framework else Origin.COUNTED
    if number is None:
        return Epoch(0 if latest is None else latest.number + 1, origin)
    if reader.restarts is not None or latest is None or latest.number != number or reader.restored:
        return Epoch(number, origin, reader.restarts or 0)
    return Epoch(number, origin, latest.repeat + 1)


class Clock:
    """``seed`` is None unless the piece's samples depend on the epoch. ``shuffles`` says that their order does too."""

    def __init__(self, name: str, seed: int | None, *, shuffles: bool = False) -> None:
        self.name, self.draws, self.shuffles = name, seed is not None, shuffles
        self.guard = RepeatGuard(name, seed)
        # It holds the program's own epoch or, until there is one, that of rule 4.
        self.cell = EpochCell()
        # By the id of each outermost dataset that has been read, a reference to it and the epoch of its latest pass.
        self._latest: dict[int, tuple[object, Epoch]] = {}
        self._datasets_seen = 0
        # What the program has named since accelerate last began a pass, and the loop's number in the pass after that.
        self._calls: list[int] = []
        self._set_at: int | None = None
        self.accelerates_call: object = None

    @property
    def own(self) -> Epoch | None:
        epoch = self.cell.get()
        return epoch if epoch is not None and epoch.origin is Origin.SET else None

    def set(self, number: int) -> None:
        self.cell.set(Epoch(number, Origin.SET))
        self._calls = [*(each for each in self._calls[-2:] if each != number), number]
        self._set_at = None
        self.guard.clear()

    def follow(self, epoch: Epoch) -> None:
        if self.own is None:
            self.cell.set(epoch)

    def hear_count(self, count: int, progress: object) -> None:
        """Take the call with which accelerate begins a pass.

        It also hands on the call of a prepared loader's ``set_epoch``, which a ``Trainer`` makes in every epoch. So of
        several numbers, one that is not the count wins. Of two such calls with no pass between, the first was handed on.
        """
        own, calls = self.own, self._calls
        if others := [number for number in calls if number != count]:
            self.set(others[-1])
        elif self.accelerates_call == (count, progress):
            self.set(count)
        elif own is not None and 0 < own.number == self._set_at:
            # The program has set the count once, and that goes on by itself.
            self.cell.set(None)
        self._calls, self.accelerates_call = [], None if calls else (count, progress)

    def choose(self, reader: Reader) -> Epoch:
        leader, count = leader_of(reader), count_of(reader)
        if (own := self.own) is not None:
            if leader is None and count is not None:
                self.require_own_epoch_to_move(count, reader)
            return own
        if leader is not None:
            return leader._next_position(reader)[0]
        if count is None and (followed := self.cell.get()) is not None:
            return followed
        _, latest = self._latest.get(id(reader.dataset), (None, None))
        epoch = next_epoch(latest, count, reader)
        if self.draws and reader.restarts is None:
            epoch = self._keep_fresh(epoch, latest, count, reader)
        if not reader.restores_finished_pass:
            # An entry goes with its dataset, whose id may be used again.
            forget = partial(self._latest.pop, id(reader.dataset))
            can_go = type(reader.dataset).__weakrefoffset__
            self._latest[id(reader.dataset)] = weakref.ref(reader.dataset, forget) if can_go else reader.dataset, epoch
            self._datasets_seen += latest is None
        return epoch

    def _keep_fresh(self, epoch: Epoch, latest: Epoch | None, count: int | None, reader: Reader) -> Epoch:
        """Keep the draws apart, or raise, where the number is only a count of passes."""
        if latest is None and not epoch.number:
            # Every outermost dataset counts from 0.
            epoch = epoch._replace(repeat=self._datasets_seen)
        elif latest is not None and (epoch.repeat or epoch.origin is Origin.COUNTED):
            self.require_countable(can_be_saved=reader.can_be_saved and not reader.has_framework)
        if not epoch.key:
            self.guard.doubt(reader)
        return epoch._replace(repeat=latest.repeat) if latest is not None and count is None else epoch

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

    def require_own_epoch_to_move(self, loops_number: int, reader: Reader) -> None:
        """Raise if the program set the epoch once and the loop has moved on. For evaluation, 0 is meant to stay."""
        if (own := self.own) is None:
            return
        if self._set_at is None:
            self._set_at = loops_number
        elif self.draws and loops_number > self._set_at and own.number:
            raise RuntimeError(
                f"{self.name} is still in epoch {own.number}, as its own set_epoch was told, while the loop has reached "
                f"epoch {loops_number}, so it would repeat its draws. Call its set_epoch before every epoch, or never"
            )
        elif self.draws and loops_number > self._set_at:
            self.guard.doubt(reader, is_repeat=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": {}, "_datasets_seen": 0}
