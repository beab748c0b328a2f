"""Turn an option's value, whether a Python object or typed text, into its one checked form.

Each parser raises `ValueError` with the words that follow the option's name in the error message.
"""

from __future__ import annotations

import math
import operator
import shlex
from collections.abc import Callable, Collection, Iterable
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.wording import did_you_mean

Parser = Callable[[Any], Any]


def checked(name: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def whole(lowest: int, highest: int) -> Parser:
    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = None
        if number is None or isinstance(value, bool) or not lowest <= number <= highest:
            raise ValueError(f"expected a whole number from {lowest} to {highest}, got {value!r}")
        return number

    return parse


def seconds(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise ValueError(f"expected a positive number of seconds, got {value!r}")
    return number


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r}")
    return value


def shell_words(value: Any) -> str:
    """Return arguments as a shell would take them. They may be none at all."""
    if isinstance(value, (list, tuple)) and all(isinstance(word, str) for word in value):
        return shlex.join(value)
    if not isinstance(value, str):
        raise ValueError(f"expected arguments as text or as a list of texts, got {value!r}")
    try:
        return shlex.join(shlex.split(value))
    except ValueError as error:
        raise ValueError(f"{str(error).lower()} in {value!r}") from None


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int)) or not str(value).strip():
        raise ValueError(f"expected a name, got {value!r}")
    return str(value).strip()


def one_of(choices: Collection[str]) -> Parser:
    def parse(value: Any) -> str:
        word = text(value)
        if word not in choices:
            raise ValueError(f"unknown value {word!r}; {did_you_mean(word, choices)}")
        return word

    return parse


def several(item: Parser, *, may_be_empty: bool = True) -> Parser:
    """Accept one value, any iterable, or text with commas or spaces between the values."""

    def parse(value: Any) -> tuple[Any, ...]:
        values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        words = [word for each in values for word in (_split(each) if isinstance(each, str) else [each])]
        if not words and not may_be_empty:
            raise ValueError(f"expected at least one value, got {value!r}")
        return tuple(dict.fromkeys(map(item, words)))

    def _split(line: str) -> list[str]:
        # A field's name may hold spaces.
        words = line.split(",") if item is text else line.replace(",", " ").split()
        return [word for word in words if word.strip()]

    return parse


def callable_or(other: Parser) -> Parser:
    return lambda value: value if callable(value) else other(value)
