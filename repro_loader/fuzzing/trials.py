"""Try examples within a budget, on real ranks or on virtual ones."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Note, Statement
from repro_loader.checks.registry import checks_of
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Progress, Runner
from repro_loader.search import virtual_ranks
from repro_loader.search.gathering import gather
from repro_loader.search.planning import around
from repro_loader.search.verdict import decide
from repro_loader.settings.options import Options
from repro_loader.settings.scenario import Scenario

# The others need runs of their own, and their faults seldom depend on a size.
FUZZED = checks_of(["determinism", "coverage", "locks", "state", "resume"])
NAMES = [finding.name for check in FUZZED for finding in check.findings]
_KEPT_TRACES = 64


class OutOfBudget(BaseException):
    """No `Exception`, so that Hypothesis lets it through instead of shrinking it."""


@dataclass
class Outcome:
    example: Scenario
    errors: list[str]
    statements: list[Statement]
    traces: list[Trace]


@dataclass
class Trials:
    """Each example is tried once, so a search sees one verdict for it even where the fault is a race."""

    target: Any
    options: Options
    runner: Runner
    examples: float = math.inf
    deadline: float = math.inf
    progress: Progress | None = None
    is_virtual: bool = False
    tried: int = 0
    runs: int = 0
    errors: dict[Scenario, list[str]] = field(default_factory=dict)
    _traces: dict[Scenario, Trace] = field(default_factory=dict)

    def _spend(self, count: int) -> int:
        if self.tried >= self.examples or time.monotonic() >= self.deadline or self.runner.hung:
            raise OutOfBudget
        count = int(min(count, self.examples - self.tried))
        self.tried += count
        return count

    def _outcome(self, example: Scenario, statements: list[Statement], traces: list[Trace]) -> Outcome:
        findings = decide(statements, self.options, NAMES).findings
        errors = [each.fact.name for each in findings if each.severity == "error"]
        self.errors.setdefault(example, errors)
        if self.progress:
            self.progress(self.tried, int(self.examples) if self.examples < math.inf else 0, example)
        return Outcome(example, errors, statements, traces)

    def on_real_ranks(self, example: Scenario, *, afresh: bool = False) -> Outcome:
        if afresh or len(self._traces) > _KEPT_TRACES:
            self._traces.clear()
        evidence = Evidence(self.options)
        statements = gather(self, evidence, FUZZED, around(example, evidence))
        return self._outcome(example, statements, evidence.traces)

    @property
    def unstarted(self) -> list[Scenario]:
        return self.runner.unstarted

    @property
    def hung(self) -> bool:
        return self.runner.hung

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        """Examples share their smallest runs, so traces are kept for a while."""
        scenarios = list(scenarios)
        traces = self.runner.run(scenario for scenario in scenarios if scenario not in self._traces)
        self.runs += len(traces)
        self._traces.update((trace.scenario, trace) for trace in traces)
        return [self._traces[scenario] for scenario in scenarios if scenario in self._traces]

    def _on_virtual_ranks(self, examples: Sequence[Scenario]) -> list[Outcome]:
        runs, outcomes = virtual_ranks.VirtualRuns(self.target, self.options), []
        scenarios = [example.but(virtual=True) for example in examples]
        # Each process costs more than many examples, so one makes all the runs that are likely to be needed.
        runs.run([*scenarios, *map(virtual_ranks.baseline_for, scenarios)])
        for example, scenario in zip(examples, scenarios, strict=True):
            evidence = Evidence(self.options)
            plan = virtual_ranks.with_a_baseline([scenario], evidence)
            statements = gather(runs, evidence, checks_of(["coverage"]), plan)
            statements = [each for each in statements if isinstance(each, Note) or each.name in virtual_ranks.NAMES]
            outcomes.append(self._outcome(example, statements, evidence.traces))
            if outcomes[-1].errors:  # Finding the cause of each further failure would cost a process.
                break
        self.tried -= len(examples) - len(outcomes)
        return outcomes

    def attempt(self, examples: Sequence[Scenario], *, afresh: bool = False) -> list[Outcome]:
        """Try the first of `examples`, or on virtual ranks all up to the first that fails, as the budget allows."""
        if self.is_virtual:
            examples = examples[: self._spend(len(examples))]
            try:
                return self._on_virtual_ranks(examples)
            except virtual_ranks.NotVirtual:
                self.is_virtual, self.tried = False, self.tried - len(examples)
        self._spend(1)
        return [self.on_real_ranks(examples[0], afresh=afresh)]
