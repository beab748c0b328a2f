"""Run, judge, and run what the checks still ask for, until there is a report."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from repro_loader.checks import disjoint, families, virtual
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.resume import can_resume
from repro_loader.checks.statements import Note, Statement
from repro_loader.checks.verdict import Graded, decide
from repro_loader.engine.job import name_of
from repro_loader.engine.modules import load_named
from repro_loader.engine.runner import Runner
from repro_loader.errors import UsageError
from repro_loader.planning import OTHER_HASH_SEED, Planner
from repro_loader.report.catalog import CATALOG
from repro_loader.report.model import Check, Finding, Report
from repro_loader.scenario.names import FAMILIES, FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import USUAL_START
from repro_loader.scenario.profiles import PROFILES
from repro_loader.scenario.scenario import Scenario
from repro_loader.scenario.script import Script
from repro_loader.scenario.token import Replay
from repro_loader.trace.events import Hang
from repro_loader.trace.trace import Trace
from repro_loader.virtual_ranks import judge_virtually, run_virtually

# Called with the number of runs done, the number known so far, and the latest scenario.
Progress = Callable[[int, int, Scenario], None]


def gather(
    target: Any,
    options: Options,
    chosen: Collection[str],
    scenarios: Sequence[Scenario] | None = None,
    progress: Progress | None = None,
) -> tuple[Evidence, list[Statement]]:
    """Run the planned scenarios, or the given ones, and whatever the `chosen` families ask for in addition."""
    evidence = Evidence(options)
    planner = Planner(evidence, chosen)
    with Runner(target, options) as runner:
        if scenarios is None and "determinism" in chosen and PROFILES[options.profile].thorough:
            runner.warm_up(OTHER_HASH_SEED)
        todo = list(planner.next_runs() if scenarios is None else scenarios)
        while todo and not runner.hung:
            evidence.add(runner.run(todo, _reporter(progress, len(evidence.traces), len(todo))))
            if not (todo := planner.next_runs() if scenarios is None else []):
                statements = families.judge(evidence, chosen)
                todo = evidence.wanted
    if runner.hung:
        statements = [*families.judge(evidence, chosen), Note("The hang ended the matrix; some scenarios did not run.")]
    return evidence, [*statements, *planner.notes]


def _reporter(progress: Progress | None, before: int, planned: int) -> Callable[[Trace], None]:
    done: set[Scenario] = set()

    def on_trace(trace: Trace) -> None:
        done.add(trace.scenario)
        if progress:
            progress(before + len(done), before + planned, trace.scenario)

    return on_trace


def examine(
    run: Callable[[Iterable[Scenario]], list[Trace]], scenario: Scenario, options: Options, chosen: Collection[str]
) -> tuple[Evidence, list[Statement]]:
    """Judge one scenario, beside the same without its disturbance and the smallest one."""
    evidence = Evidence(options)
    plain = scenario.but(delays=None, habit=None, resume=(), resume_on=None)
    fewest = min(options.ranks or [options.replicas if isinstance(options.replicas, int) else scenario.ranks])
    smallest = plain.but(ranks=min(fewest, scenario.ranks), workers=min(*(options.workers or [0]), scenario.workers))
    smallest = smallest.but(start=USUAL_START, persistent_workers=False, prefetch_factor=None)
    evidence.add(run(dict.fromkeys((smallest, plain.but(start=USUAL_START), plain))))
    unbroken = evidence.find(plain)
    todo = [scenario] if unbroken and (not scenario.resume or (can_resume(unbroken) and unbroken.epochs)) else []
    if unbroken and todo and scenario.resume:
        steps = min(len(each.batches) for passes in unbroken.epochs for each in passes) - unbroken.truncated
        points = tuple(point._replace(batch=min(point.batch, steps)) for point in scenario.resume)
        todo = [scenario.but(resume=points)] if steps > 0 and not unbroken.truncated else []
    while True:
        traces = run(each for each in todo if not evidence.tried(each))
        evidence.add(traces)
        statements = families.judge(evidence, chosen)
        if not evidence.wanted or any(trace.of(Hang) for trace in evidence.traces) or (todo == evidence.wanted):
            return evidence, statements
        todo = evidence.wanted


def _investigate_virtually(target: Any, options: Options, scenarios: Sequence[Scenario]) -> Report:
    began = time.monotonic()
    traces = run_virtually(target, options, scenarios)
    if isinstance(traces, str):
        report = investigate(target, dataclasses.replace(options, virtual_ranks=None), ["coverage"])
        report.notes.insert(0, f"The target was checked on a few real ranks instead of virtual ones: {traces}.")
        return report
    statements = [statement for each in judge_virtually(target, options, traces) for statement in each]
    statements.append(Note("The ranks were virtual: indices requested, contents not checked."))
    return make_report([name_of(target)], options, statements, [*virtual.NAMES], traces, time.monotonic() - began)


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
    began, sides, statements = time.monotonic(), [], []
    options = Options.parse({"start": USUAL_START, **options.given()})
    for target in (first, second):
        evidence, said = gather(target, options, ["failures"])
        if not options.seeding:  # a split that follows the global seed differs between ranks that are seeded apart
            several = [trace.scenario for trace in evidence.plain if evidence.is_distributed(trace)]
            with Runner(target, options) as runner:
                evidence.add(runner.run(scenario.but(seeding="per-rank") for scenario in several[:1]))
        sides.append(evidence)
        statements += said
    statements += disjoint.judge(*sides)
    names, traces = ["crash", "hang", "shard-overlap"], [trace for side in sides for trace in side.traces]
    return make_report([name_of(first), name_of(second)], options, statements, names, traces, time.monotonic() - began)


def make_report(
    targets: list[str],
    options: Options,
    statements: list[Statement],
    names: list[str],
    traces: list[Trace],
    seconds: float,
) -> Report:
    verdict = decide(statements, options, names)
    given = {
        name: {"callable": name_of(value)} if callable(value) else value for name, value in options.given().items()
    }

    def finding(graded: Graded) -> Finding:
        fact = graded.fact
        scenarios = tuple(dict.fromkeys(trace.scenario for trace in fact.runs))
        token = Replay(fact.name, tuple(targets), given, scenarios).encode()
        message = f"{fact.message} {graded.remark}".strip()
        severity = "error" if graded.severity == "error" else "warning"
        return Finding(
            fact.name, severity, message, scenarios[0], tuple(fact.witness), fact.site, CATALOG[fact.name].fix, token
        )

    return Report(
        target=" and ".join(targets),
        seed=options.seed,
        findings=list(map(finding, verdict.findings)),
        allowed=list(map(finding, verdict.allowed)),
        checks=[Check(name, *state) for name, state in verdict.checks.items()],
        notes=verdict.notes,
        traces=traces,
        seconds=seconds,
    )


def replay(token: str, targets: Sequence[Any] = (), progress: Progress | None = None) -> Report:
    """Rerun the scenarios behind a finding. `targets` stand in for those that cannot be found by name."""
    saved = Replay.decode(token)
    named = {name: value["callable"] for name, value in saved.options.items() if isinstance(value, dict)}
    targets = targets or [Script.parse(name) or name for name in saved.targets]
    for name in (*targets, *named.values()):
        if isinstance(name, str) and name.startswith("<"):
            raise UsageError(f"{name} cannot be found by name; rerun its test with seed {saved.scenarios[0].seed}")
    loaded = {option: name if option == "setup" else load_named(name) for option, name in named.items()}
    options = Options.parse({**saved.options, **loaded})
    if len(targets) == 2:
        return investigate_disjoint(targets[0], targets[1], options)
    # The token's ranks were part of a matrix, so they are meant even where they alone look like a single-GPU pipeline.
    options = dataclasses.replace(options, ranks=options.ranks or tuple(sorted({s.ranks for s in saved.scenarios})))
    return investigate(targets[0], options, [FAMILY_OF[saved.finding]], saved.scenarios, progress)
