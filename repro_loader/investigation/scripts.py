"""Check every loader of an unmodified training script."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

from repro_loader.checks.check import Note, Unchecked
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.registry import FINDINGS, checks_of
from repro_loader.engine.runner import Progress
from repro_loader.errors import UsageError
from repro_loader.investigation.checking import examine, investigate
from repro_loader.investigation.reporting import OUTPUT_NOTE, make_report
from repro_loader.report.model import Check, Report
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import START_METHODS
from repro_loader.scenario.script import Script
from repro_loader.trace.events import ScriptStopped, ScriptUse


def investigate_script(script: Script, options: Options, progress: Progress | None = None) -> Report:
    if not Path(script.path).is_file():
        raise UsageError(f"there is no script {script.path!r}")
    began = time.monotonic()
    # Two ranks also show which loaders only the first rank uses.
    step = options.replicas if isinstance(options.replicas, int) else 2
    counts = sorted(options.ranks or (step, 2 * step))[:2]
    listing = options.scenario(start=(options.start or START_METHODS)[0])
    evidence = Evidence(options)
    statements = examine(script, evidence, checks_of([]), [listing.but(ranks=n) for n in counts], progress)
    stops = evidence.events(ScriptStopped)
    statements += [Note(f"The script failed once its loaders were cut short: {stop.error}") for _, stop in stops]
    users: dict[str, set[int]] = {}
    for _, event in evidence.events(ScriptUse):
        users.setdefault(event.use, set()).add(event.rank)
    if evidence.completed and not users:
        statements.append(Note("The script iterated no DataLoader."))
    # Only the runs that watch a loader can pass a check or meet a requirement.
    statements += [Unchecked(name, "no loader was checked") for name in FINDINGS]
    overall = make_report([str(script)], options, statements, list(FINDINGS), evidence.traces, began)
    reports = {}
    for use, ranks in users.items() if all(each.severity != "error" for each in overall.findings) else ():
        alone = len(ranks) < evidence.plain[-1].scenario.ranks
        narrowed = dataclasses.replace(options, ranks=(1,), replicas=1, nodes=None) if alone else options
        label = _label(use) + (", which not all ranks use" if alone else "")
        reports[label] = investigate(dataclasses.replace(script, use=use), narrowed, progress=progress)
    return dataclasses.replace(_merged(overall, reports), target=script.path, seconds=time.monotonic() - began)


def _label(use: str) -> str:
    built, number, iterated = use.split("\n")
    # The outer frames tell apart the loaders that one helper builds.
    which = "" if number == "0.0" else f" (number {1 + sum(map(int, number.split('.')))} from there)"
    return f"the loader built at {built.replace(' < ', ' via ')}{which} and iterated at {iterated.partition(' < ')[0]}"


def _merged(overall: Report, reports: dict[str, Report]) -> Report:
    if not reports:
        return overall
    merged = dataclasses.replace(
        overall,
        checks=[],
        notes=[note for note in overall.notes if not note.startswith(OUTPUT_NOTE)],
        unmet=list(dict.fromkeys(name for report in reports.values() for name in report.unmet)),
        _ranks_checked=any(report._ranks_checked for report in reports.values()),
    )
    for number, (label, report) in enumerate(reports.items(), 1):
        merged.notes.append(f"Loader {number} is {label}.")
        for name in ("findings", "allowed"):
            found = [dataclasses.replace(each, witness=(label, *each.witness)) for each in getattr(report, name)]
            getattr(merged, name).extend(found)
        for trace in report.traces:
            trace.subject = f"Loader {number}, {label}"
        merged.traces = [*merged.traces, *report.traces]
    merged.notes = list(dict.fromkeys([*merged.notes, *(note for each in reports.values() for note in each.notes)]))
    for checks in zip(*(report.checks for report in reports.values()), strict=True):
        worst = min(checks, key=lambda check: ("failed", "not-checked", "passed").index(check.status))
        only = [str(number) for number, check in enumerate(checks, 1) if check.status == worst.status]
        some = f"loader {', '.join(only)}: " if worst.reason and len(only) < len(checks) else ""
        merged.checks.append(Check(worst.name, worst.status, some + worst.reason))
    return merged
