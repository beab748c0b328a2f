"""Ids and digests as packed numbers, of which an epoch may have millions."""

from __future__ import annotations

import base64
from array import array
from collections.abc import Iterable, Sequence

import xxhash


def number_for(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")) >> 1


class Numbers(array):  # type: ignore[type-arg]
    """Four bytes for each number while they are all small, and eight otherwise."""

    def plus(self, more: Iterable[int]) -> Numbers:
        """Return these, extended in place where their width allows."""
        more = more if isinstance(more, list) else list(more)
        try:
            self.fromlist(more)
        except OverflowError:
            return Numbers("q", [*self, *more])
        return self


def packed(numbers: Iterable[int] = ()) -> Numbers:
    return Numbers("I").plus(numbers)


def to_text(numbers: Numbers) -> str:
    return numbers.typecode + base64.b64encode(numbers).decode()


def from_text(text: str | Sequence[int]) -> Numbers:
    return Numbers(text[0], base64.b64decode(text[1:])) if isinstance(text, str) else packed(text)
