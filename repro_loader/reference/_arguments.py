"""Checks of arguments, worded the same way for every piece."""

import math
import numbers
import operator
import reprlib
from collections.abc import Iterable, Sized
from typing import Any, Literal

from torch.utils.data import Dataset, IterableDataset

Tail = Literal["pad", "drop", "exact"]
TAILS = ("pad", "drop", "exact")

INT64_MAX = 2**63 - 1


def mismatch(name: str, value: object, expected: str) -> str:
    return f"{name} must be {expected}, but got {name}={reprlib.repr(value)} ({type(value).__name__})"


def integer(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool):
        raise TypeError(mismatch(name, value, "an integer"))
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(mismatch(name, value, "an integer")) from None
    if minimum is not None and number < minimum:
        raise ValueError(mismatch(name, value, f"at least {minimum}"))
    if maximum is not None and number > maximum:
        raise ValueError(mismatch(name, value, f"at most {maximum}"))
    return number


def epoch_number(epoch: int) -> int:
    return integer("epoch", epoch, 0, INT64_MAX)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(mismatch(name, value, "True or False"))
    return value


def seconds(name: str, value: Any) -> float:
    """Return a time-out, with ``None`` turned into infinity."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(mismatch(name, value, "a number of seconds or None"))
    if not float(value) >= 0:
        raise ValueError(mismatch(name, value, "at least 0"))
    return float(value)


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(mismatch(name, value, "one of " + ", ".join(map(repr, choices))))


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(mismatch(name, value, "callable"))


def require_iterable(name: str, value: object) -> None:
    if not isinstance(value, Iterable):
        raise TypeError(mismatch(name, value, "iterable"))


def is_map_style(dataset: object) -> bool:
    # IterableDataset inherits a __getitem__ that only raises.
    getter = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    return getter is not Dataset.__getitem__ and not isinstance(dataset, IterableDataset)


def length(name: str, value: object) -> int:
    if not isinstance(value, Sized):
        raise TypeError(mismatch(name, value, "an object with a length"))
    return len(value)


def length_if_any(value: Any) -> int | None:
    # A loader or a wrapper has __len__ even where what it wraps has none.
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
