"""The traces that checks look at, and the further runs that they ask for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from repro_loader.checks.statements import Fact
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Event
from repro_loader.trace.trace import Pass, Trace

E = TypeVar("E", bound=Event)
T = TypeVar("T")


def _key(scenario: Scenario) -> Scenario:
    # A shorter run is a prefix of a longer one, so its length is no factor.
    return scenario.but(max_batches=0, skim=0, sweep=False)


class Evidence:
    """A check never runs anything: `ask` notes what is missing, and the check is called again once it is there."""

    def __init__(self, options: Options, traces: Iterable[Trace] = ()) -> None:
        self.options = options
        self.wanted: list[Scenario] = []
        self._traces: dict[Scenario, Trace] = {}
        self._memo: dict[Hashable, Any] = {}
        self.add(traces)

    def add(self, traces: Iterable[Trace]) -> None:
        self._traces.update((_key(trace.scenario), trace) for trace in traces)
        self.wanted = []
        self.traces = sorted(self._traces.values(), key=lambda trace: trace.scenario.size)
        self.completed = [trace for trace in self.traces if trace.completed]
        # Unbroken runs with no experiment, the smallest first.
        self.plain = [trace for trace in self.completed if not (trace.scenario.experiment or trace.scenario.resume)]

    def tried(self, scenario: Scenario) -> Trace | None:
        return self._traces.get(_key(scenario))

    def find(self, scenario: Scenario) -> Trace | None:
        """Return the scenario's trace if it ran to its end."""
        trace = self.tried(scenario)
        return trace if trace and trace.completed else None

    def ask(self, scenario: Scenario) -> Trace | None:
        if not self.tried(scenario) and _key(scenario) not in map(_key, self.wanted):
            self.wanted.append(scenario)
        return self.find(scenario)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]  # type: ignore[no-any-return]

    def events(self, kind: type[E], traces: Iterable[Trace] | None = None) -> Iterator[tuple[Trace, E]]:
        """Yield each event of one kind, by default from the plain runs."""
        return ((trace, event) for trace in (self.plain if traces is None else traces) for event in trace.of(kind))

    def experiments(self, name: str) -> list[Trace]:
        return [trace for trace in self.traces if trace.scenario.experiment == name]

    def pairs(self, **usual: Any) -> Iterator[tuple[Trace, Trace]]:
        """Yield `(base, variant)` for completed runs that differ only in that the base has the `usual` values."""
        for variant in self.completed:
            base = self.find(variant.scenario.but(**usual))
            if base and base is not variant and base in self.plain:
                yield base, variant

    def reference(self, trace: Trace) -> Trace:
        """Return the smallest plain run that has the same data as `trace` should."""
        wanted = (trace.scenario.seed, trace.scenario.params)
        return next((each for each in self.plain if (each.scenario.seed, each.scenario.params) == wanted), trace)

    def passes(self, trace: Trace, epoch: int) -> list[Pass]:
        """Return an epoch's passes, one for each group of replicas."""
        groups = trace.groups
        return [trace.epochs[epoch][groups.index(group)] for group in sorted(set(groups))]

    def is_distributed(self, trace: Trace) -> bool:
        return len(set(trace.groups)) > 1

    def under_other_seeding(self, fact: Fact, is_clean: Callable[[Trace], bool]) -> Fact:
        """Soften a fault that goes away under the other seeding, unless the user chose one."""
        scenario = fact.runs[0].scenario
        if self.options.seeding or fact.circumstance or not self.is_distributed(fact.runs[0]):
            return fact
        other = "per-rank" if scenario.seeding == "same" else "same"
        twin = self.ask(scenario.but(seeding=other))
        if twin is None or not is_clean(twin):
            return fact
        return dataclasses.replace(fact, runs=[*fact.runs, twin], circumstance=f"needs-{other}-seeding")
