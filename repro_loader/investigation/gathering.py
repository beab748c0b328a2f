"""The one loop of running and judging, whoever makes the runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from repro_loader.checks.check import Check, Note, Statement
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.trace import Trace

# A plan gives one list of runs after another. It may look at the evidence so far before it gives the next.
Plan = Iterable[Iterable[Scenario]]


class Runs(Protocol):
    """Forked ranks, virtual ranks, or a process group that someone else has launched."""

    @property
    def hung(self) -> bool:
        """Whether a run has hung, after which no more are made."""

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        """Return a trace for each scenario that can be run."""


def gather(runs: Runs, evidence: Evidence, checks: Sequence[Check], plan: Plan) -> list[Statement]:
    """Make the planned runs, and then whatever the checks ask for, until they ask for nothing."""

    def make(scenarios: Iterable[Scenario]) -> None:
        todo = [scenario for scenario in dict.fromkeys(scenarios) if not evidence.was_attempted(scenario)]
        evidence.add(runs.run(todo) if todo else [], asked_for=todo)

    for step in plan:
        make(step)
    while True:
        statements = judge(evidence, checks)
        if not evidence.wanted:
            return (
                [*statements, Note("The hang ended the matrix; some scenarios did not run.")]
                if runs.hung
                else statements
            )
        make(evidence.wanted)
