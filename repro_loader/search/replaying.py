"""Rerun the scenarios in a token."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from repro_loader.checks.registry import FINDINGS
from repro_loader.errors import UsageError
from repro_loader.launch.host.runner import Progress
from repro_loader.launch.targets.modules import load_named
from repro_loader.report.model import Report
from repro_loader.search.checking import investigate, investigate_disjoint
from repro_loader.search.scripts import investigate_script
from repro_loader.settings.names import FAMILY_OF
from repro_loader.settings.options import NAMED_BY_FILE, Options
from repro_loader.settings.script import Script
from repro_loader.settings.token import Replay

# The undisturbed run may by luck take the very order that the delays force.
_TRIES_FOR_A_RACE = 4


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("callable"), str)


def replay(token: str, targets: Sequence[Any] = (), progress: Progress | None = None) -> Report:
    """Rerun the scenarios behind a finding. `targets` stand in for those that cannot be found by name."""
    saved = Replay.decode(token)
    named = {name: value["callable"] for name, value in saved.options.items() if _is_named(value)}
    targets = targets or [Script.parse(name) or name for name in saved.targets]
    for name in (*targets, *named.values()):
        if isinstance(name, str) and name.startswith("<"):
            raise UsageError(f"{name} cannot be found by name; rerun its test with seed {saved.scenarios[0].seed}")
    loaded = {option: name if option in NAMED_BY_FILE else load_named(name) for option, name in named.items()}
    options = Options.parse({**saved.options, **loaded, "require": None, "budget": None})  # These are few runs.
    for _ in range(_TRIES_FOR_A_RACE if FINDINGS[saved.finding].is_race else 1):
        report = _rerun(saved, targets, options, progress)
        if any(finding.name == saved.finding for finding in (*report.findings, *report.allowed)):
            break
    return report


def _rerun(saved: Replay, targets: Sequence[Any], options: Options, progress: Progress | None) -> Report:
    if len(targets) == 2:
        return investigate_disjoint(targets[0], targets[1], options)
    if isinstance(targets[0], Script):
        return investigate_script(targets[0], options, [FAMILY_OF[saved.finding]], saved.scenarios, progress)
    # The token's ranks were part of a matrix, so they are meant even where they alone look like a single-GPU pipeline.
    options = dataclasses.replace(options, ranks=options.ranks or tuple(sorted({s.ranks for s in saved.scenarios})))
    return investigate(targets[0], options, [FAMILY_OF[saved.finding]], saved.scenarios, progress)
