"""What the wrappers of streams share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .._datasets.wrapper import Wrapper
from .._epochs.epoch import Origin
from .._epochs.reading import Reading
from .._frameworks import running_loop, torch_loaders
from .._frameworks.lightning import errors_unmasked
from .position import ResumableItems
from .source import Passes

# This is above every bit of an epoch's key.
_ROUND_SHIFT = 128


class StreamWrapper(Wrapper):
    def __init__(self, *, draws: bool, shuffles: bool = False) -> None:
        super().__init__(draws=draws, shuffles=shuffles)
        self._passes = Passes(self._WRAPS)

    def _items(self, epoch: int) -> Iterator[Any]:
        raise NotImplementedError

    def _open(self) -> Iterable[Any]:
        return self._passes.begin(self._wrapped)

    def _check_pass(self, reading: Reading) -> None:
        reading.loop.require_resumable(reading.dataset, reading.restored)
        if torch_loaders.has_workers(reading.iterator):
            self._passes.require_restartable(self._wrapped)

    @errors_unmasked()
    def __iter__(self) -> Iterator[Any]:
        plan = self._plan()
        if plan is None:
            return self._items_without_a_loader()
        if plan.refusal is not None:
            self._epoch_to_read()
        items = self._items_in_a_loader()
        if plan.saves_position:
            return ResumableItems(items, self, plan)
        return items

    def _items_without_a_loader(self) -> Iterator[Any]:
        reading = Reading(running_loop(), self)
        self._check_pass(reading)
        epoch = self._clock.choose(reading)
        if epoch.origin is not Origin.COUNTED:
            self._forward(epoch)
        yield from self._items(epoch.key)

    def _items_in_a_loader(self) -> Iterator[Any]:
        """A dataset around this one may read it several times in one pass, and each time it draws afresh."""
        epoch = self._epoch_to_read()
        plan = self._plan()
        assert plan is not None
        rounds = 0 if epoch.origin is Origin.SET else plan.rounds
        yield from self._items(epoch.key + (rounds << _ROUND_SHIFT))
        plan.rounds += 1
