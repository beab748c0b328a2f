"""What a check is. It never runs anything: it plans runs, and turns their traces into statements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Circumstance, Severity, Statements, Violated
from repro_loader.checks.shapes import Shapes
from repro_loader.settings.names import FAMILY_OF
from repro_loader.settings.scenario import Scenario

# The roles of `Definition` events, from the likeliest to hold a fault.
CONTENT, ORDER = ("dataset", "stream"), ("sampler", "stream")


def or_use(advice: str, piece: str) -> str:
    return f"{advice} Or use repro_loader.reference.{piece}."


@dataclass(frozen=True)
class FindingType:
    name: str
    meaning: str
    fix: str
    severity: Severity = "error"
    suspects: tuple[str, ...] = CONTENT
    circumstances: tuple[Circumstance, ...] = ()
    folds: tuple[str, ...] = ()  # the findings that can be mere consequences of this one
    explains: Callable[[Violated, Violated], bool] = lambda cause, consequence: True
    essential: bool = False  # its family has not passed unless this has
    varies: tuple[Literal["ranks", "workers"], ...] = ()  # the counts that must all have run for it to pass
    probes: tuple[str, ...] = ()  # those without which it cannot be seen
    is_race: bool = False


@dataclass(frozen=True)
class Check:
    judge: Callable[[Evidence], Statements]
    findings: tuple[FindingType, ...] = ()
    plan: Callable[[Shapes], Iterable[Scenario]] = lambda shapes: ()  # the runs that it always needs
    # Findings of other checks in its family that it reports too, each in a circumstance of its own.
    extends: Mapping[str, Circumstance] = field(default_factory=dict)
    by_loader: bool = False  # where each batch joins those of several loaders, it judges each loader by itself

    @property
    def names(self) -> list[str]:
        return [*(finding.name for finding in self.findings), *self.extends]

    @property
    def family(self) -> str:
        return FAMILY_OF[self.names[0]]
