"""Runs on virtual ranks, and their plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from repro_loader.checks.evidence import Evidence
from repro_loader.history.events import Definition, Event, Finished, NeedsRealRanks, NextScenario
from repro_loader.history.storage import History
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Runner
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Inspect
from repro_loader.settings.scenario import Scenario

NAMES = ("crash", "hang", "shard-overlap", "missing-samples", "uneven-ranks", "wrong-length")
_BASELINE_RANKS = (1, 2, 3, 4)


class NotVirtual(Exception):
    """The target needs real ranks, and the message says why."""


class VirtualRuns:
    """One process goes through all the scenarios that are asked for at once. Their traces are kept for later askers."""

    hung = False
    unstarted = ()

    def __init__(self, target: Any, options: Options) -> None:
        self._target, self._options = target, options
        self._traces: dict[Scenario, Trace] = {}

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        scenarios = [
            each for each in scenarios if each.virtual and each.without(Inspect).is_plain and not each.simulate
        ]
        if todo := [scenario for scenario in dict.fromkeys(scenarios) if scenario not in self._traces]:
            self._traces.update(zip(todo, self._run(todo), strict=True))
        return [self._traces[scenario] for scenario in scenarios]

    def _run(self, scenarios: list[Scenario]) -> list[Trace]:
        with Runner(self._target, self._options, virtual=scenarios) as runner:
            (whole,) = runner.run([Scenario(fuzzing=scenarios[0].fuzzing)])
        if not whole.of(Finished) or whole.of(NeedsRealRanks):
            raise NotVirtual(
                next((each.reason for each in whole.of(NeedsRealRanks)), "it did not run to its end there")
            )
        events: list[list[Event]] = []
        for event in whole.events:
            if isinstance(event, NextScenario):
                events.append([*whole.of(Definition), Finished()])
            elif events:
                events[-1].append(event)
        return [
            Trace(History(each, own, whole.seconds / len(scenarios)))
            for each, own in zip(scenarios, events, strict=True)
        ]


def baseline_for(scenario: Scenario, ranks: int = 1) -> Scenario:
    return scenario if ranks >= scenario.ranks else scenario.but(ranks=ranks, control=True)


def with_a_baseline(scenarios: Sequence[Scenario], evidence: Evidence) -> Iterator[list[Scenario]]:
    """Plan the scenarios beside the one with the fewest ranks that the target accepts."""
    smallest = min(scenarios, key=lambda scenario: scenario.ranks)
    for ranks in _BASELINE_RANKS:
        yield [baseline := baseline_for(smallest, ranks), *scenarios]
        if evidence.find(baseline):
            return
