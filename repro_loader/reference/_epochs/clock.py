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
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._ranks import has_other_ranks
from .epoch import UNTOLD, Epoch, EpochCell, Origin
from .reading import Reading


@dataclass
class _History:
    """The passes over one outermost dataset."""

    dataset: Callable[[], object]
    # Which of the piece's outermost datasets this is. Their counts are apart, so their draws must be too.
    ordinal: int
    latest: Epoch | None = None
    # How many passes have had each of a framework's numbers.
    passes: Counter[int] = field(default_factory=Counter)


class Clock:
    """``draws`` says that the piece's samples depend on the epoch, and ``shuffles`` that their order does too."""

    def __init__(self, piece: str, *, draws: bool, shuffles: bool = False) -> None:
        self.piece, self.draws, self.shuffles = piece, draws, shuffles
        # It holds the program's own epoch or, until there is one, that of rule 4.
        self.cell = EpochCell()
        self._histories: list[_History] = []
        self._datasets_seen = 0
        self._loops_number_when_set: int | None = None
        self._count_was_set = False

    @property
    def own(self) -> Epoch | None:
        epoch = self.cell.get()
        return epoch if epoch is not None and epoch.origin is Origin.SET else None

    def set(self, number: int) -> None:
        self.cell.set(Epoch(number, Origin.SET))
        self._loops_number_when_set = None

    def follow(self, epoch: Epoch) -> None:
        if self.own is None:
            self.cell.set(epoch)

    def trust_count(self) -> None:
        """Note that the program has set the framework's count, so an equal number is meant to give equal draws."""
        self._count_was_set = True

    def choose(self, reading: Reading) -> Epoch:
        loop = reading.loop
        count = loop.count()
        if (own := self.own) is not None:
            if count is not None and loop.is_training is not False:
                self.require_not_left_behind(count, is_training=bool(loop.is_training))
            return own
        if reading.leader is not None:
            return reading.leader.epoch_for(reading)
        history = self._history_of(reading.dataset)
        if count is not None:
            epoch = self._from_count(count, reading, history)
        elif reading.samplers_number:
            epoch = Epoch(reading.samplers_number)
        elif (followed := self.cell.get()) is not None:
            epoch = followed
        elif history.latest is None:
            epoch = UNTOLD._replace(repeat=history.ordinal if self.draws else 0)
        elif reading.samplers_number == 0:
            # This sampler may never be told, or not yet. Its later numbers must stay unused.
            epoch = UNTOLD._replace(repeat=history.latest.repeat + 1)
        else:
            epoch = Epoch(history.latest.number + 1, Origin.COUNTED, history.ordinal)
        if epoch.origin is Origin.COUNTED and epoch.key:
            self.require_countable(can_be_saved=reading.can_be_saved)
        history.latest, self._count_was_set = epoch, False
        return epoch

    def _from_count(self, count: int, reading: Reading, history: _History) -> Epoch:
        if (restarts := reading.loop.restarts(reading.dataset)) is not None:
            return Epoch(count, repeat=restarts)
        if self._count_was_set or not self.draws or reading.restored is not None:
            history.passes[count] = 0
        if self.draws and not self._count_was_set and (history.latest is None or reading.restored is not None):
            reading.loop.require_true_count()
        if repeat := history.passes[count]:
            self.require_countable(can_be_saved=False)
        history.passes[count] += 1
        return Epoch(count, repeat=repeat)

    def require_countable(self, *, can_be_saved: bool) -> None:
        if self.shuffles and has_other_ranks():
            reason = "a pass that only one rank has made would put the ranks' orders out of step"
        elif self.draws and can_be_saved:
            reason = "a StatefulDataLoader would not save a count of passes"
        else:
            return
        raise RuntimeError(
            f"{self.piece} is being read again, but nothing has told it a new epoch, and {reason}. Call its set_epoch "
            "before every epoch, or set_epoch(0) once if the draws are meant to stay"
        )

    def require_not_left_behind(self, loops_number: int, *, is_training: bool) -> None:
        """Raise if the program set the epoch once and the loop has moved on. For evaluation, 0 is meant to stay."""
        if (own := self.own) is None or not self.draws:
            return
        if self._loops_number_when_set is None:
            self._loops_number_when_set = loops_number
        elif loops_number > self._loops_number_when_set and (is_training or own.number):
            raise RuntimeError(
                f"{self.piece} is still in epoch {own.number}, as its own set_epoch was told, while the loop has "
                f"reached epoch {loops_number}, so it would repeat its draws. Call its set_epoch before every epoch, "
                "or never"
            )

    def _history_of(self, dataset: object) -> _History:
        self._histories = [each for each in self._histories if each.dataset() is not None]
        for history in self._histories:
            if history.dataset() is dataset:
                return history
        # A list or a range takes no weak reference.
        reference = weakref.ref(dataset) if type(dataset).__weakrefoffset__ else lambda: dataset
        self._histories.append(_History(reference, self._datasets_seen))
        self._datasets_seen += 1
        return self._histories[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_histories": [], "_datasets_seen": 0}
