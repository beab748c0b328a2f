"""Check a pipeline inside a live process group."""

from __future__ import annotations

import dataclasses
import multiprocessing
import time
from contextlib import closing
from typing import Any

from repro_loader.checks import families
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Note
from repro_loader.engine.job import name_of
from repro_loader.engine.live import LiveGroup
from repro_loader.errors import UsageError
from repro_loader.investigation.reporting import make_report
from repro_loader.report.model import Report
from repro_loader.scenario.names import FAMILIES, FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Delays, Scenario
from repro_loader.trace.events import Failure

_BATCHES = 200
_FIXED_BY_THE_LAUNCHER = ("ranks", "virtual_ranks", "start", "setup", "resume_ranks", "resume_workers")


def attach(target: Any, options: Options) -> Report:
    if fixed := [name for name in _FIXED_BY_THE_LAUNCHER if name in options.given()]:
        raise UsageError(f"{fixed[0]}: attach checks the running group as it is, so this option does not apply")
    if isinstance(target, str):
        raise UsageError(f"attach takes the loader itself or a function that builds it, not the name {target!r}")
    began = time.monotonic()
    with closing(LiveGroup(target, options)) as group:
        # The group was launched on purpose, so ranks that all deliver everything are a fault.
        evidence = Evidence(dataclasses.replace(options, ranks=(group.ranks,)))
        todo, statements = _first_runs(target, options, group), []
        while todo := group.from_rank_0(todo):
            evidence.add(filter(None, [group.run(scenario) for scenario in todo]))
            statements = families.judge(evidence, FAMILIES) if group.rank == 0 else []
            todo = [each for each in evidence.wanted if group.can_rebuild and each.experiment != "sources"]
        misuse = [failure.error for _, failure in evidence.events(Failure, evidence.traces) if failure.kind == "misuse"]
        if error := group.from_rank_0(misuse[:1]):
            raise UsageError(error[0])
        if not group.can_rebuild:
            statements.append(Note("A loader can be read only as it is; a function that builds it allows more checks."))
        seconds = time.monotonic() - began
        report = make_report([name_of(target)], options, statements, list(FAMILY_OF), evidence.traces, seconds)
        shared: Report = group.from_rank_0(dataclasses.replace(report, traces=[]))
        return shared if group.rank else report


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
    delayed = [scenario.but(delays=Delays("jitter"))] * (options.delays != "off")
    return [scenario, scenario.but(attempt=1), *delayed]
