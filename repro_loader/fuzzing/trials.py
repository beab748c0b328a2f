"""Try examples within a budget, on real ranks or on virtual ones."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from repro_loader.checks.statements import Statement
from repro_loader.checks.verdict import decide
from repro_loader.engine.runner import Runner
from repro_loader.investigation.gathering import Progress, examine
from repro_loader.investigation.virtual_ranks import judge_virtually, run_virtually
from repro_loader.scenario.names import FAMILIES
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.trace import Trace

# The others need runs of their own, and their faults seldom depend on a size.
FUZZED = ("failures", "determinism", "coverage", "locks", "state", "resume")
NAMES = [name for family in FUZZED for name in FAMILIES[family]]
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
        evidence, statements = examine(self._run, example, self.options, FUZZED)
        return self._outcome(example, statements, evidence.traces)

    def _run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        scenarios = list(scenarios)
        traces = self.runner.run(scenario for scenario in scenarios if scenario not in self._traces)
        self.runs += len(traces)
        self._traces.update((trace.scenario, trace) for trace in traces)
        return [self._traces[scenario] for scenario in scenarios if scenario in self._traces]

    def attempt(self, examples: Sequence[Scenario], *, afresh: bool = False) -> list[Outcome]:
        """Try the first of `examples`, or on virtual ranks as many as the budget allows."""
        if self.is_virtual:
            examples = examples[: self._spend(len(examples))]
            traces = run_virtually(self.target, self.options, examples)
            if not isinstance(traces, str):
                judged = zip(examples, judge_virtually(self.target, self.options, traces), traces, strict=True)
                return [self._outcome(example, statements, [trace]) for example, statements, trace in judged]
            self.is_virtual, self.tried = False, self.tried - len(examples)
        self._spend(1)
        return [self.on_real_ranks(examples[0], afresh=afresh)]
