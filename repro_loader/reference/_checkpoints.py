"""Checkpoints through a wrapper: of a dataset that has a state, and of a loader that is being read ahead."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

_METHODS = ("state_dict", "load_state_dict")


def has_state(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in _METHODS)


def lend_state(owner: object, borrower: object) -> None:
    """Give ``borrower`` the two methods of ``owner``, unless its class has its own.

    Frameworks take their presence as a promise, and from Python 3.12 on look for them without ``__getattr__``.
    """
    if not any(hasattr(type(borrower), name) for name in _METHODS):
        vars(borrower).update({name: getattr(owner, name) for name in _METHODS})


class Snapshot(NamedTuple):
    state: Any = None
    error: Exception | None = None


class ConsumedState:
    """The state that ``loader`` had just after the batch which the loop took last."""

    def __init__(self, loader: Any, stop_reading: Callable[[], None]) -> None:
        self._loader = loader
        self._stop_reading = stop_reading
        # With no snapshot, nothing has been read ahead and the loader speaks for itself.
        self.snapshot: Snapshot | None = None

    def take_snapshot(self) -> Snapshot | None:
        if not has_state(self._loader):
            return None
        try:
            # A state may refer to objects that the next batch changes.
            return Snapshot(copy.deepcopy(self._loader.state_dict()))
        except Exception as error:
            # A program that never saves must not fail for it.
            return Snapshot(error=error.with_traceback(None))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.snapshot is None or args or kwargs:
            return self._loader.state_dict(*args, **kwargs)
        if self.snapshot.error is not None:
            raise self.snapshot.error
        return copy.deepcopy(self.snapshot.state)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_reading()
        self.snapshot = None
        return self._loader.load_state_dict(*args, **kwargs)
