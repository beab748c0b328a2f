"""A guard against iterating a used-up iterator, which would give an empty epoch without a word."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.utils.data import IterableDataset

T = TypeVar("T")


class Passes:
    def __init__(self, argument: str) -> None:
        self._argument = argument
        self._begun = False

    def begin(self, source: Iterable[T]) -> Iterator[T]:
        # A dataset may be its own iterator and rewind in __iter__.
        if self._begun and isinstance(source, Iterator) and not isinstance(source, IterableDataset):
            raise RuntimeError(
                f"{self._argument} is an iterator ({type(source).__name__}) that an earlier pass has used; "
                "pass an object whose __iter__ starts afresh"
            )
        self._begun = True
        return iter(source)
