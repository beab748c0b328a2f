"""One hook for Python's audit events. Each `id()` raises one, so a hook for each listener would slow a script down."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]

_listeners: dict[str, tuple[Listener, ...]] = {}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(event, args)


@functools.cache
def _add_the_hook() -> None:
    sys.addaudithook(_audit)  # It cannot be removed.


@contextmanager
def listening(events: Iterable[str], listener: Listener) -> Iterator[None]:
    _add_the_hook()
    events = list(events)
    _listeners.update({event: (*_listeners.get(event, ()), listener) for event in events})
    try:
        yield
    finally:
        _listeners.update(
            {event: tuple(each for each in _listeners[event] if each is not listener) for event in events}
        )
