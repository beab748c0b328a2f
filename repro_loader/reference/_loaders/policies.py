"""Which workers get each item of a stage that runs once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol


class DispatchPolicy(Protocol):
    """Names the workers that get ``item``, the one at ``position`` in this epoch. It runs in the main process."""

    def __call__(self, position: int, item: Any, num_workers: int, /) -> Iterable[int]: ...


def broadcast(position: int, item: Any, num_workers: int, /) -> Iterable[int]:
    """Give every item to every worker."""
    return range(num_workers)


def round_robin(position: int, item: Any, num_workers: int, /) -> Iterable[int]:
    """Give item i to worker i mod n alone."""
    return (position % num_workers,)
