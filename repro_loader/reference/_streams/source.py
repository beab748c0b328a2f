"""Guards against an iterator in the place of a stream, which would give short or empty epochs without a word."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.utils.data import IterableDataset

T = TypeVar("T")

_CURE = "pass an object whose __iter__ starts afresh"


def is_single_use(source: object) -> bool:
    # A dataset may be its own iterator and rewind in __iter__.
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


class Passes:
    def __init__(self, argument: str) -> None:
        self._argument = argument
        self._begun = False

    def begin(self, source: Iterable[T]) -> Iterable[T]:
        """Return ``source`` if this process can read it from its start."""
        if self._begun and is_single_use(source):
            raise RuntimeError(f"{self._describe(source)} that an earlier pass has used; {_CURE}")
        self._begun = True
        return source

    def require_restartable(self, source: object) -> None:
        # A forked copy of an iterator over memory is sound, and nothing tells it from one over a file.
        if is_single_use(source):
            raise ValueError(
                f"{self._describe(source)}. If it reads an open file or a socket, the workers share one position in "
                f"it, so items are lost and later epochs are empty; {_CURE}"
            )

    def _describe(self, source: object) -> str:
        return f"{self._argument} is an iterator ({type(source).__name__})"
