"""What the answers to all questions share: their forms as text, as JSON and as a page."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from repro_loader.report.lines import plain
from repro_loader.report.model import framed
from repro_loader.report.page.rendering import page_of_answer

FORMAT = 1


def labelled(rows: Iterable[tuple[str, str]], indent: int = 2) -> Iterator[str]:
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    return (f"{' ' * indent}{label:<{width}}{text}" for label, text in rows)


@dataclass(repr=False)
class Answer(ABC):
    target: str
    notes: list[str]

    @property
    @abstractmethod
    def ok(self) -> bool: ...

    @property
    @abstractmethod
    def headline(self) -> str: ...

    @abstractmethod
    def body(self) -> Iterator[str]: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    def __repr__(self) -> str:
        lines = [*self.body(), *(f"note: {note}" for note in self.notes), f"{self.target}: {self.headline}"]
        return "\n".join(map(plain, lines))

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        return {"format": FORMAT, "ok": self.ok, "target": self.target, **self.facts(), "notes": self.notes}

    def to_html(self) -> str:
        """Return the page that `--html` writes."""
        return page_of_answer(self)

    def _repr_html_(self) -> str:
        return framed(self.to_html())
