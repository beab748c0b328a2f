"""The checks of each family of findings."""

from __future__ import annotations

from collections.abc import Callable, Collection

from repro_loader.checks import (
    coverage,
    determinism,
    devices,
    failures,
    locks,
    randomness,
    resources,
    resume,
    state,
    steps,
)
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Note, Statement, Statements
from repro_loader.wording import counted

CHECKS: dict[str, tuple[Callable[[Evidence], Statements], ...]] = {
    "failures": (failures.judge,),
    "determinism": (determinism.judge,),
    "randomness": (randomness.judge,),
    "coverage": (coverage.judge, steps.judge),
    "locks": (locks.judge,),
    "devices": (devices.judge,),
    "state": (state.judge,),
    "resume": (resume.judge,),
    "resources": (resources.judge,),
}


def judge(evidence: Evidence, families: Collection[str]) -> list[Statement]:
    statements = [each for family in families for check in CHECKS[family] for each in check(evidence)]
    if not evidence.completed:  # each check's own reason would only hide this one
        statements = [each for each in statements if isinstance(each, (Fact, Note))]
    return statements + list(_remarks(evidence))


def _remarks(evidence: Evidence) -> Statements:
    for trace in evidence.plain[:1]:
        if trace.built.has_set_epoch:
            yield Note(
                "The harness called set_epoch; a generator function as the target would check your own loop too."
            )
        if trace.truncated:
            stopped = max(len(each.batches) for each in trace.epochs[0])
            skimmed = any(each.skimmed for each in trace.epochs[0])
            later = "later ones only as whole batches" if skimmed else "later ones not at all"
            yield Note(
                f"The data is long or endless: samples were compared in each rank's first {counted(stopped, 'batch')}, "
                f"and {later}; see max_batches=."
            )
