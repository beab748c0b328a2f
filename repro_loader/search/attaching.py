"""Check a pipeline inside a live process group."""

from __future__ import annotations

import dataclasses
import multiprocessing
import time
from contextlib import closing
from typing import Any, cast

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Note
from repro_loader.checks.registry import CHECKS, FINDINGS
from repro_loader.errors import UsageError
from repro_loader.history.events import Failure
from repro_loader.launch.host.live import LiveGroup
from repro_loader.launch.targets.job import name_of
from repro_loader.report.model import Report
from repro_loader.search.gathering import gather
from repro_loader.search.reporting import make_report
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Delays, Rerun
from repro_loader.settings.scenario import Scenario

_BATCHES = 200
_FIXED_BY_THE_LAUNCHER = ("ranks", "virtual_ranks", "nodes", "start", "setup", "resume_ranks", "resume_workers")


def attach(target: Any, options: Options) -> Report:
    if fixed := [name for name in (*_FIXED_BY_THE_LAUNCHER, "budget") if name in options.given()]:
        raise UsageError(f"{fixed[0]}: attach checks the running group as it is, so this option does not apply")
    if isinstance(target, str):
        raise UsageError(f"attach takes the loader itself or a function that builds it, not the name {target!r}")
    with closing(LiveGroup(target, options)) as group:
        outcome = None
        if group.rank == 0:
            outcome = _judge(target, options, group)
        else:
            group.serve()
        # The traces stay on rank 0, since they can be large.
        shared = group.from_rank_0(dataclasses.replace(outcome, traces=[]) if isinstance(outcome, Report) else outcome)
    if isinstance(shared, UsageError):
        raise shared
    return outcome if isinstance(outcome, Report) else cast(Report, shared)


def _judge(target: Any, options: Options, group: LiveGroup) -> Report | UsageError:
    # The group was launched on purpose, so ranks that all deliver everything are a fault.
    began, evidence = time.monotonic(), Evidence(dataclasses.replace(options, ranks=(group.ranks,)))
    statements = gather(group, evidence, CHECKS, [_first_runs(target, options, group)])
    group.dismiss()
    for _, failure in evidence.events(Failure, evidence.traces):
        if failure.kind == "misuse":
            return UsageError(failure.error)
    if not group.can_rebuild:
        statements.append(Note("A loader can be read only as it is; a function that builds it allows more checks."))
    return make_report([name_of(target)], options, statements, list(FINDINGS), evidence.traces, began)


def _first_runs(target: Any, options: Options, group: LiveGroup) -> list[Scenario]:
    scenario = options.scenario(
        ranks=group.ranks,
        workers=max(options.workers or [getattr(target, "num_workers", 2)]),
        start=multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0],
        max_batches=options.max_batches or _BATCHES,
        sweep=True,
    )
    if not group.can_rebuild:
        return [scenario]
    delayed = [] if options.delays == "off" else [scenario.plus(Delays("jitter"))]
    return [scenario, scenario.plus(Rerun()), *delayed]
