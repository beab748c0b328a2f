"""Stand where the training loop would: receive a rank's batches and record them."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from repro_loader.engine.keys import IdList, ids_by_key, sampler_ids
from repro_loader.probes import delays
from repro_loader.probes.census import take_census
from repro_loader.probes.context import emit, heartbeat, here
from repro_loader.probes.fetches import note_overwrite, note_rank_draws
from repro_loader.probes.generators import watch
from repro_loader.trace.digest import Description, describe
from repro_loader.trace.events import Batch, EpochEnd, EpochStart, Sweep
from repro_loader.trace.packing import number_for, packed

_SHOWN_BATCHES = 256
# The first batches are kept for a few steps and digested again, which shows a buffer or a small ring being reused.
_REREAD_BATCHES = 16
_KEPT_BATCHES = 4
_SCOUT_SECONDS = 5
_ENOUGH_TO_EXTRAPOLATE = 1  # seconds


class Consumer:
    def __init__(self, key: Any) -> None:
        self._key = key
        self.of_sampler = False
        self.keeps_batches = True
        self.in_epoch = self.truncated = False
        self.count = 0  # batches in this epoch, those before a resume included
        self._declared: int | None = None
        self._first_batch_time = 0.0
        self._skimmed = packed()
        self.ids = IdList()  # of the whole epoch, in a sweep
        self._kept: deque[tuple[Any, Description]] = deque()

    def prepare_epoch(self, epoch: int) -> None:
        """Call this before `set_epoch`, whose draws belong to the new epoch."""
        here.epoch, here.iterating, here.skimming = epoch, True, False
        watch.begin_epoch()

    def begin_epoch(self, declared: int | None = None, consumed: int = 0) -> None:
        self.in_epoch, self.truncated, self.count = True, False, consumed
        self._declared, self._skimmed, self.ids = declared, packed(), IdList()
        emit(EpochStart(here.epoch, declared))
        delays.before_epoch()

    @property
    def full(self) -> bool:
        scenario = here.scenario
        if scenario.habit == "break" and here.epoch == 0 and self.count and not here.own_loop:
            return True
        # Several ranks must stop at the same batch, or a collective would be left waiting.
        timed = scenario.experiment == "scout" and scenario.ranks == 1 and self.count >= 2
        return self.count >= scenario.last_batch or (timed and self._would_take_too_long())

    def _would_take_too_long(self) -> bool:
        elapsed = time.monotonic() - self._first_batch_time
        expected = elapsed / self.count * (self._declared or 0) if elapsed > _ENOUGH_TO_EXTRAPOLATE else 0
        return max(elapsed, expected) > _SCOUT_SECONDS

    def take(self, batch: Any) -> None:
        ids = self._ids(batch)
        if here.scenario.sweep and ids:
            self.ids.add(ids)
        if here.skimming:
            self._skimmed = self._skimmed.plus([number_for(describe(batch, here.ignore).digest)])
            heartbeat()
        else:
            self._record(batch, ids)
        self.count += 1
        here.skimming = here.scenario.skim > 0 and self.count >= here.scenario.max_batches

    def _record(self, batch: Any, ids: list[str] | None) -> None:
        note_rank_draws()
        watch.hand_back()
        if len(self._kept) == _KEPT_BATCHES or self.count >= _REREAD_BATCHES:
            self._check_oldest()
        described = describe(batch, here.ignore, show=self.count < _SHOWN_BATCHES)
        emit(Batch(here.epoch, described.digest, described.fields, described.shown, described.volume, ids))
        if self.count < _REREAD_BATCHES and self.keeps_batches:
            self._kept.append((batch, described))
        if self.count == 0:
            self._first_batch_time = time.monotonic()
        delays.after_batch(self.count)

    def _ids(self, batch: Any) -> list[str] | None:
        if self._key is not None:
            return ids_by_key(self._key, batch)
        return sampler_ids(batch) if self.of_sampler else None

    def _check_oldest(self) -> None:
        if self._kept:
            note_overwrite("batch", *self._kept.popleft())

    @property
    def is_long(self) -> bool:
        return self.truncated or bool(self._skimmed)

    def end_epoch(self, sweep: Sweep | None = None, steps: int | None = None) -> None:
        """For a long epoch, `sweep` and `steps` are what its sampler gives to its very end."""
        if self.in_epoch:
            self.in_epoch = False
            note_rank_draws()
            watch.hand_back()
            while self._kept:
                self._check_oldest()
            if self.is_long and not self.truncated:
                sweep, steps = self.ids.sweep() or sweep, self.count
            if sweep:
                emit(sweep)
            emit(EpochEnd(here.epoch, self.is_long, steps, self._skimmed, read_to_end=not self.truncated))
            if here.scenario.experiment == "leaks":
                take_census("epoch")
