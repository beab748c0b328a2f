"""What a check can say. Severity, folding and allowances are decided later, in `verdict`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from repro_loader.trace.trace import Trace


@dataclass
class Fact:
    name: str
    message: str
    runs: Sequence[Trace]  # the first shows the fault; the others are what it was compared with
    witness: Sequence[str] = ()
    site: str = ""
    circumstance: str = ""  # a key of `CIRCUMSTANCES`
    cause: str = ""  # where the finding has several, a key of `catalog.FIXES`
    also: list[Trace] = field(default_factory=list)  # further runs with the same fault


@dataclass
class Passed:
    name: str


@dataclass
class Unchecked:
    name: str
    reason: str


@dataclass
class Note:
    text: str


Statement = Fact | Passed | Unchecked | Note
Statements = Iterator[Statement]


def status(name: str, checked: object, reason: str) -> Statement:
    """A fact of the same name overrides this."""
    return Passed(name) if checked else Unchecked(name, reason)
