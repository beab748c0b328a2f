"""Notice a script that trains on after its loader's last pass, as it does on `itertools.cycle` or a list of batches.

Runs end at the start of a pass, so nothing else would end this one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from repro_loader.history.events import Replayed
from repro_loader.history.values.digest import describe
from repro_loader.launch.scripts.watching import WatchedPass
from repro_loader.recording.context import emit, here, in_pass
from repro_loader.recording.reach import found

_COMPARED_CALLS = 3
# A loop may have read a whole pass ahead, and call its model several times on each batch.
_MOST_CALLS_FOR_A_BATCH, _MOST_FURTHER_CALLS = 4, 256


class Replays:
    """Follows the model's calls from the first batch of one pass on."""

    def __init__(self, source: WatchedPass, leave: Callable[[], None]) -> None:
        self.source, self._leave = source, leave
        self._first: list[str] = []
        self._latest: deque[str] = deque(maxlen=_COMPARED_CALLS)
        self._calls = self._calls_after_the_end = 0

    def note_call(self, inputs: Any) -> None:
        self._calls += 1
        if self._calls <= _COMPARED_CALLS:
            self._first.append(_digest(inputs))
        elif self.source.is_over:
            self._calls_after_the_end += 1
            self._latest.append(_digest(inputs))
            if self._has_begun_again():
                _record(self.source)
                self._leave()
            elif self._calls_after_the_end > _MOST_CALLS_FOR_A_BATCH * self.source.given + _MOST_FURTHER_CALLS:
                self._leave()

    def _has_begun_again(self) -> bool:
        """One batch may come several times in a row, or in turn with a second view of it."""
        is_telling = len(set(self._first)) > 1 and self._calls > self.source.given > 1
        return is_telling and list(self._latest) == self._first


class Cycles:
    """Follows the passes that `itertools.cycle` holds. Under noise or beside another loader, no input comes again."""

    def __init__(self) -> None:
        self._held: dict[str, WatchedPass] = {}  # by loader, until it begins another pass

    def note_batch(self, each: WatchedPass) -> None:
        if each.is_cycled:
            self._held[each.loader] = each
        else:
            self._held.pop(each.loader, None)

    def note_step(self) -> None:
        for each in list(self._held.values()):
            if each.trains and each.is_over:
                _record(self._held.pop(each.loader))


def _record(replayed: WatchedPass) -> None:
    with in_pass(replayed.id):
        emit(Replayed())


def _digest(inputs: Any) -> str:
    """What a model has computed, such as a hidden state, is no data."""
    data = [each for each in found(torch.Tensor, inputs) if type(each) is torch.Tensor and not each.requires_grad]
    with suppress(RuntimeError):  # A tensor under `vmap` has no memory to read.
        return describe(data, here.scope).digest
    return ""
