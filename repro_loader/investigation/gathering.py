"""The loop of running and judging: for a whole matrix, or around one scenario."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from repro_loader.checks import families
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.resume import can_resume
from repro_loader.checks.statements import Note, Statement
from repro_loader.engine.runner import Runner
from repro_loader.investigation.planning import OTHER_HASH_SEED, Planner
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import USUAL_START
from repro_loader.scenario.profiles import PROFILES
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Hang
from repro_loader.trace.trace import Trace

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
