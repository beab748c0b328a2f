"""The small turns of phrase that all messages share."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("tch", "ss")) else "s")
    return f"{number} {noun if number == 1 else plural}"


def listed(items: Iterable[object], most: int = 6) -> str:
    words = list(map(str, items))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def did_you_mean(word: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
