"""A position in a stream that a ``StatefulDataLoader`` saves, so that a resume elsewhere can be refused."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from .._epochs.passes import Plan
from .._parts import has_state, parts_of
from .._ranks import Replica


class ResumableItems(Iterator[Any]):
    """It resumes by reading the epoch again up to the saved item, and then checks that it is where it was."""

    def __init__(self, items: Iterator[Any], stream: object, plan: Plan) -> None:
        self._items, self._plan = items, plan
        parts = list(parts_of(stream))
        self._replicas = [part.num_replicas for part in parts if isinstance(part, Replica)]
        # A transform may be a module, whose state is no position.
        self._stateful = next((part for part in parts if has_state(part) and not isinstance(part, Module)), None)
        self._position = 0
        self._to_restore: dict[str, Any] | None = None

    def __next__(self) -> Any:
        if self._to_restore is not None:
            self._restore(self._to_restore)
        item = next(self._items)
        self._position += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        return self._to_restore or {
            "position": self._position,
            "epoch": self._plan.epoch.key if self._plan.epoch else 0,
            "num_replicas": self._replicas,
            "inner": self._inner_digest(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The loader may throw this pass away, so nothing is read yet.
        self._to_restore = state

    def _restore(self, state: dict[str, Any]) -> None:
        self._to_restore = None
        if not state["position"]:
            return
        if state["num_replicas"] != self._replicas:
            raise ValueError(
                f"the stream was saved in mid-epoch with num_replicas={state['num_replicas']}, and cannot go on with "
                f"{self._replicas}. Resume on the same number of ranks, and change it between epochs"
            )
        if self._plan.epoch and state["epoch"] != self._plan.epoch.key:
            raise ValueError(
                f"the StatefulDataLoader was saved in the middle of epoch {state['epoch']}, but is resumed in epoch "
                f"{self._plan.epoch.key}. Call the stream's set_epoch with the saved epoch before iter(loader) or, "
                "for a checkpoint from an epoch's last step, resume with a plain DataLoader"
            )
        for _ in range(state["position"]):
            next(self)
        if state["inner"] != self._inner_digest():
            raise ValueError(
                f"reading the epoch again left the wrapped {type(self._stateful).__name__} in another state than the "
                "saved one. Make its order depend on set_epoch alone, or give it to StatefulDataLoader unwrapped"
            )

    def _inner_digest(self) -> str | None:
        if self._stateful is None or not self._position:
            return None
        text = re.sub(r" at 0x\w+", "", repr(self._stateful.state_dict()))
        return hashlib.sha256(text.encode()).hexdigest()
