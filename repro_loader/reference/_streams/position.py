"""A position in a stream that a ``StatefulDataLoader`` saves, so that a resume elsewhere can be refused."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from .._epochs.passes import Pass, Piece
from .._parts import has_state, parts_of
from .._ranks import Replica

_CURES = {
    "num_replicas": "Resume on the same number of ranks, and change it between epochs",
    "epoch": "Call its set_epoch with the saved epoch or, after an epoch's last step, resume with a plain DataLoader",
    "inner state": "Make its order depend on set_epoch alone, or give it to StatefulDataLoader unwrapped",
}


class ResumableItems(Iterator[Any]):
    """It resumes by reading the epoch again up to the saved item, and then checks that it is where it was."""

    def __init__(self, items: Iterator[Any], stream: Piece, current: Pass) -> None:
        self._items, self._clock, self._pass = items, stream._clock, current
        parts = list(parts_of(stream))
        self._replicas = [part.num_replicas for part in parts if isinstance(part, Replica)]
        # A transform may be a module, whose state is no position.
        self._stateful = next((part for part in parts if has_state(part) and not isinstance(part, Module)), None)
        self._position = 0
        self._to_restore: dict[str, Any] = {}

    def __next__(self) -> Any:
        if self._to_restore:
            self._restore()
        item = next(self._items)
        self._position += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        if self._to_restore or not self._position:
            return self._to_restore or {"position": 0}
        inner = re.sub(r" at 0x\w+", "", repr(None if self._stateful is None else self._stateful.state_dict()))
        place = {"epoch": self._pass.epoch_of(self._clock).key, "num_replicas": self._replicas}
        return {"position": self._position, **place, "inner state": hashlib.sha256(inner.encode()).hexdigest()[:16]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The loader may throw this pass away, so nothing is read yet.
        self._to_restore = state

    def _restore(self) -> None:
        saved, self._to_restore = self._to_restore, {}
        self._position = sum(1 for _ in itertools.islice(self._items, saved["position"]))
        found = self.state_dict()
        for name, cure in _CURES.items():
            if found.get(name) != saved.get(name):
                raise ValueError(
                    f"the stream was saved in mid-epoch with {name}={saved.get(name)}, but reading it again gives "
                    f"{found.get(name)}. {cure}"
                )
