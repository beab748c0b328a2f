"""From a target to its report: under a matrix, in one scenario, on virtual ranks, or beside a second target."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Sequence
from typing import Any

from repro_loader.checks import disjoint, virtual_ranks
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Note
from repro_loader.engine.job import name_of
from repro_loader.engine.runner import Runner
from repro_loader.investigation.gathering import Progress, examine, gather
from repro_loader.investigation.reporting import make_report
from repro_loader.investigation.virtual_ranks import judge_virtually, run_virtually
from repro_loader.report.model import Report
from repro_loader.scenario.names import FAMILIES
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import USUAL_START
from repro_loader.scenario.scenario import Scenario


def _investigate_virtually(target: Any, options: Options, scenarios: Sequence[Scenario]) -> Report:
    began = time.monotonic()
    traces = run_virtually(target, options, scenarios)
    if isinstance(traces, str):
        report = investigate(target, dataclasses.replace(options, virtual_ranks=None), ["coverage"])
        report.notes.insert(0, f"The target was checked on a few real ranks instead of virtual ones: {traces}.")
        return report
    statements = [statement for each in judge_virtually(target, options, traces) for statement in each]
    statements.append(Note("The ranks were virtual: indices requested, contents not checked."))
    return make_report([name_of(target)], options, statements, [*virtual_ranks.NAMES], traces, time.monotonic() - began)


def investigate_scenario(target: Any, options: Options, chosen: Collection[str], scenario: Scenario) -> Report:
    if scenario.virtual:
        return _investigate_virtually(target, options, [scenario])
    began, chosen = time.monotonic(), _with_failures(chosen)
    with Runner(target, options) as runner:
        evidence, statements = examine(runner.run, scenario, options, chosen)
    return make_report(
        [name_of(target)], options, statements, _names(chosen), evidence.traces, time.monotonic() - began
    )


def _with_failures(chosen: Collection[str]) -> list[str]:
    return [family for family in FAMILIES if family in (*chosen, "failures")]


def _names(chosen: Collection[str]) -> list[str]:
    return [name for family in chosen for name in FAMILIES[family]]


def investigate(
    target: Any,
    options: Options,
    chosen: Collection[str] = FAMILIES,
    scenarios: Sequence[Scenario] | None = None,
    progress: Progress | None = None,
) -> Report:
    if scenarios is None and options.virtual_ranks:
        scenarios = [options.scenario(ranks=ranks, virtual=True) for ranks in sorted(options.virtual_ranks)]
    if scenarios and scenarios[0].virtual:
        return _investigate_virtually(target, options, scenarios)
    began, chosen = time.monotonic(), _with_failures(chosen)
    evidence, statements = gather(target, options, chosen, scenarios, progress)
    return make_report(
        [name_of(target)], options, statements, _names(chosen), evidence.traces, time.monotonic() - began
    )


def investigate_disjoint(first: Any, second: Any, options: Options) -> Report:
    began, statements = time.monotonic(), []
    sides: list[Evidence] = []
    options = Options.parse({"start": USUAL_START, **options.given()})
    for target in (first, second):
        evidence, said = gather(target, options, ["failures"])
        if not options.seeding:  # a split that follows the global seed differs between ranks that are seeded apart
            several = [trace.scenario for trace in evidence.plain if evidence.is_distributed(trace)]
            with Runner(target, options) as runner:
                evidence.add(runner.run(scenario.but(seeding="per-rank") for scenario in several[:1]))
        for trace in evidence.traces:
            trace.subject = f"{'Second' if sides else 'First'} pipeline, {name_of(target)}"
        sides.append(evidence)
        statements += said
    statements += disjoint.judge(*sides)
    names, traces = ["crash", "hang", "shard-overlap"], [trace for side in sides for trace in side.traces]
    return make_report([name_of(first), name_of(second)], options, statements, names, traces, time.monotonic() - began)
