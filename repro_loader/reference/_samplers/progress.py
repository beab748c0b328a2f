"""Which epoch a sampler's next pass is in, and where it starts.

``set_epoch`` only records its number, whoever calls it. A pass sorts the calls out as it begins, when it knows the
framework's count: one call with that count is the framework's, and the rest are the program's.
"""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._epochs.clock import UNTOLD, Epoch, Origin
from .._epochs.passes import next_epoch
from .._frameworks import Reader
from .._random.permutation import Permutation

# Large enough to hide NumPy's cost per call, small enough to stay in cache and give the first index at once.
_BLOCK = 8192
# Frameworks make a few calls before a pass, and a program that makes more means its latest.
_CALLS_KEPT = 8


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
    _block: Iterator[int] = field(default_factory=lambda: iter(()))
    _block_end: int = 0

    @property
    def handed_out(self) -> int:
        return self._block_end - operator.length_hint(self._block)

    @property
    def is_finished(self) -> bool:
        return self.handed_out >= self.length and self.has_begun

    def blocks(self, share: Share, order: Permutation | None) -> Iterator[Iterator[int]]:
        while self._block_end < share.length:
            end = min(self._block_end + _BLOCK, share.length)
            steps = np.arange(self._block_end, end, dtype=np.uint64)
            # Padding wraps round to the start of the order, as many times as it takes.
            positions = (steps * np.uint64(share.stride) + np.uint64(share.first)) % np.uint64(share.size)
            indices = positions if order is None else order(positions)
            self._block, self._block_end = iter((indices + np.uint64(share.offset)).tolist()), end
            yield self._block


class Progress:
    def __init__(self) -> None:
        self.latest = Pass()
        # The calls since that pass began, and those that a loaded state has overtaken.
        self.calls: list[int] = []
        self._overtaken: list[int] = []
        self._handed_out_at_call = 0
        # How far the program's numbers are ahead of the framework's count. It is None until anything names an epoch.
        self._lead: int | None = None

    def current(self) -> Pass:
        """Return the latest pass or, if ``set_epoch`` has been called and that was not read on, the next one."""
        latest = self.latest
        if not self.calls or latest.handed_out != self._handed_out_at_call:
            return latest
        if self.calls[-1] != latest.epoch.number:
            return Pass(Epoch(self.calls[-1]))
        return Pass(latest.epoch, latest.start, is_restored=latest.is_restored)

    def tell(self, number: int) -> None:
        self.calls, self._handed_out_at_call = [*self.calls[-_CALLS_KEPT:], number], self.latest.handed_out

    def load(self, loaded: Pass) -> None:
        self.latest, self.calls, self._overtaken, self._handed_out_at_call = loaded, [], self.calls, 0

    def note_restore(self, reader: Reader) -> None:
        """A ``StatefulDataLoader`` loads its state after the loop's ``set_epoch``, which must still count."""
        if reader.restored and self.latest.is_loaded and not self.latest.has_begun:
            self.calls, self._overtaken = self._overtaken + self.calls, []
            self.latest.is_restored, self.latest.was_over = True, reader.restores_finished_pass

    def programs_number(self, reader: Reader) -> int | None:
        calls, latest, count = self.calls, self.latest, reader.count
        if count is not None and latest.has_begun and (reader.trains or latest.count is None):
            # Lightning, and accelerate with a stateful loader, make their call after a first pass has begun.
            calls = list(itertools.dropwhile((latest.epoch.number, latest.count).__contains__, calls))
        others = [number for number in calls if number != count]
        if reader.trains and others == [0] and not latest.has_begun:
            # A 0 from where the sampler was built yields to a trainer that has resumed.
            return None
        frameworks_calls = count is not None and not reader.has_lost_count
        return others[-1] if others else count if len(calls) > frameworks_calls else None

    def next_pass(self, reader: Reader, end: int) -> Pass:
        """Describe the pass that ``reader`` is about to begin. ``end`` is the last position of an epoch."""
        latest, told = self.latest, self.programs_number(reader)
        if latest.is_loaded and not latest.has_begun:
            return self._after_loading(told, reader, end)
        before = latest.epoch if latest.has_begun else None
        if told is not None:
            epoch = Epoch(told)
        elif reader.count is not None:
            epoch = next_epoch(before, max(reader.count + (self._lead or 0), 0), reader)
        elif reader.has_framework or (reader.dataset is not None and self._lead is None):
            epoch = next_epoch(before, None, reader)
        else:
            epoch = latest.epoch
        # A finished pass ends a loaded position, or a loop without set_epoch would skip those samples for ever.
        is_over = latest.is_finished and (told is None or latest.is_restored)
        if epoch.key != latest.epoch.key or is_over:
            return Pass(epoch)
        return Pass(epoch, latest.start, latest.is_loaded, latest.is_restored)

    def _after_loading(self, told: int | None, reader: Reader, end: int) -> Pass:
        loaded, saved = self.latest, self.latest.epoch.number
        if told is not None and told < saved:
            raise RuntimeError(
                f"the loop is in epoch {told}, but load_state_dict was given a state from epoch {saved}, so epochs "
                f"would be repeated. Resume the loop with set_epoch({saved}); under accelerate, on the prepared loader"
            )
        if told is None and reader.trains and (loaded.is_restored or loaded.start == end):
            told = max(reader.count or 0, saved)
        # The state does not say whether its loop calls set_epoch. Until this one does, passes are counted on.
        is_named = told is not None or self._lead is not None or reader.has_framework
        epoch = loaded.epoch._replace(origin=Origin.NAMED if is_named else Origin.COUNTED)
        if told is not None and told > saved:
            return Pass(Epoch(told))
        if loaded.was_over and told is None:
            return Pass(Epoch(saved + 1, epoch.origin))
        return Pass(epoch, end if loaded.was_over else loaded.start, True, loaded.is_restored)

    def begin(self, current: Pass, reader: Reader) -> None:
        if reader.count is not None:
            self._lead = current.epoch.number - reader.count
        elif self.calls and self._lead is None:
            self._lead = 0
        current.has_begun, current.count = True, reader.count
        self.latest, self.calls, self._overtaken = current, [], []
