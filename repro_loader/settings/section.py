"""The marker for code that must be exclusive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from repro_loader.errors import UsageError


class Observer(Protocol):
    def enter(self, name: str) -> None: ...
    def leave(self, name: str) -> None: ...


observer: Observer | None = None  # set by the section probe, only inside a run


@dataclass(frozen=True)
class Section:
    """Marks code that only one thread of one process may run at a time. It takes no lock."""

    name: str

    def __enter__(self) -> None:
        if observer:
            observer.enter(self.name)

    def __exit__(self, *exception: object) -> None:
        if observer:
            observer.leave(self.name)


def section(name: str) -> Section:
    """Return a picklable, reusable context manager that marks exclusive code. Outside a run it does nothing."""
    if not isinstance(name, str):
        raise UsageError(f"section: expected a name, got {name!r}")
    return Section(name)
