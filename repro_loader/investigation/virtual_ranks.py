"""Run and judge scenarios on virtual ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repro_loader.checks import virtual_ranks
from repro_loader.checks.statements import Fact, Statement
from repro_loader.engine.runner import Runner
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Definition, Event, Finished, IdCounts, NeedsRealRanks, VirtualFailure
from repro_loader.trace.trace import Trace


def run_virtually(target: Any, options: Options, scenarios: Sequence[Scenario]) -> list[Trace] | str:
    """Return a trace for each scenario, or the reason why the target needs real ranks."""
    scenarios = [scenario.but(virtual=True) for scenario in scenarios]
    with Runner(target, options, scenarios) as runner:
        (whole,) = runner.run([Scenario(fuzzing=scenarios[0].fuzzing)])
    if not whole.completed or whole.of(NeedsRealRanks):
        return next((event.reason for event in whole.of(NeedsRealRanks)), "it did not run to its end there")
    events: list[list[Event]] = [[*whole.of(Definition)] for _ in scenarios]
    for tally in whole.of(IdCounts):
        events[tally.example] += [tally, Finished()]
    for failure in whole.of(VirtualFailure):
        events[failure.example].append(failure)
    return [Trace(each, own, whole.seconds / len(scenarios)) for each, own in zip(scenarios, events, strict=True)]


def judge_virtually(target: Any, options: Options, traces: list[Trace]) -> list[list[Statement]]:
    """Return each trace's statements. As on real ranks, a fault that per-rank seeding removes is softened."""
    judged = [list(virtual_ranks.judge(trace, options)) for trace in traces]
    faults = [[each for each in statements if isinstance(each, Fact)] for statements in judged]
    doubtful = [facts for facts in faults if facts and facts[0].runs[0].scenario.ranks > 1 and not options.seeding]
    twins = [facts[0].runs[0].scenario.but(seeding="per-rank") for facts in doubtful]
    if twins and not isinstance(reruns := run_virtually(target, options, twins), str):
        for facts, rerun in zip(doubtful, reruns, strict=True):
            remaining = {each.name for each in virtual_ranks.judge(rerun, options) if isinstance(each, Fact)}
            for fact in (fact for fact in facts if fact.name not in remaining and rerun.completed):
                fact.circumstance = fact.circumstance or "needs-per-rank-seeding"
    return judged
