"""Turn facts into findings. These tables alone decide severity, `strict`, `allow` and what folds into what."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from repro_loader.checks.circumstances import CIRCUMSTANCES, Severity
from repro_loader.checks.statements import Fact, Note, Passed, Statement, Unchecked
from repro_loader.scenario.names import FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.trace.trace import Trace

_RANK = {"note": 0, "warning": 1, "error": 2}

WARNINGS = {"worker-count-dependent", "world-size-dependent", "seed-ignored", "memory-per-worker"}

_COUNT_DEPENDENT = ("worker-count-dependent", "world-size-dependent")
_DEPENDENT = ("timing-dependent", "start-method-dependent", *_COUNT_DEPENDENT)
_DIFFERENCES = ("nondeterministic", *_DEPENDENT, "resume-mismatch", "replica-mismatch")

# A cause, and the findings that are only its consequences. Earlier rows win.
FOLDS: dict[str, tuple[str, ...]] = {
    "unpicklable": ("crash",),
    "cuda-in-worker": ("crash",),
    "lock-order": ("hang",),
    "uneven-ranks": ("hang",),
    "shared-handle": ("crash", *_DIFFERENCES, "shard-overlap", "missing-samples", "uneven-ranks", "wrong-length"),
    "lock-overlap": _DIFFERENCES,
    "lock-not-shared": _DIFFERENCES,
    "mutated-source": ("reused-buffer", *_DEPENDENT[1:]),
    "reused-buffer": _DIFFERENCES,
    "duplicate-randomness": ("repeated-epoch", "seed-ignored", *_COUNT_DEPENDENT),
    "repeated-epoch": ("seed-ignored", *_COUNT_DEPENDENT),
    "shard-overlap": ("missing-samples", "uneven-ranks", "wrong-length", "start-method-dependent", *_COUNT_DEPENDENT),
    "missing-samples": ("start-method-dependent", *_COUNT_DEPENDENT),
    "nondeterministic": (*_DEPENDENT, "replica-mismatch"),
    "timing-dependent": _DEPENDENT[1:],
    "worker-count-dependent": ("world-size-dependent",),
}


def _explains(cause: Fact, consequence: Fact) -> bool:
    theirs, ours = cause.runs[0].scenario, consequence.runs[0].scenario
    if cause.name == "unpicklable":
        return ours.start != "fork"
    if cause.name == "uneven-ranks":
        return theirs.ranks == ours.ranks
    if cause.name in ("shared-handle", "cuda-in-worker") and not consequence.runs[0].workers:
        return False
    if consequence.name == "start-method-dependent" and cause.name in ("shard-overlap", "missing-samples"):
        return theirs.start == ours.start
    return True


@dataclass
class Graded:
    fact: Fact
    severity: Severity
    shown_by: list[Trace]  # the runs with this fault, or with one of its consequences

    @property
    def remark(self) -> str:
        return CIRCUMSTANCES[self.fact.circumstance].remark if self.fact.circumstance else ""


@dataclass
class Verdict:
    findings: list[Graded]
    allowed: list[Graded]
    checks: dict[str, tuple[str, str]]  # name: (status, reason)
    notes: list[str]


def _grade(fact: Fact, strict: bool) -> Graded:
    usual: Severity = "warning" if fact.name in WARNINGS else "error"
    severity = CIRCUMSTANCES[fact.circumstance].severity if fact.circumstance else usual
    return Graded(fact, "error" if strict else severity, [fact.runs[0], *fact.also])


def decide(statements: Iterable[Statement], options: Options, names: Iterable[str]) -> Verdict:
    """`names` are the checks that were asked for."""
    statements, names = list(statements), list(names)
    graded = [_grade(each, options.strict) for each in statements if isinstance(each, Fact) and each.name in names]
    graded.sort(key=lambda each: (-_RANK[each.severity], bool(each.fact.circumstance), each.fact.runs[0].scenario.size))
    notes = [each.text for each in statements if isinstance(each, Note)]
    notes += [each.remark for each in graded if each.severity == "note"]
    graded = [each for each in graded if each.severity != "note"]
    checks = _statuses(statements, names)
    for consequence, cause in _fold(graded, options.allow):
        checks[consequence] = ("failed", f"a consequence of {cause}")
    best: dict[str, Graded] = {}
    for each in graded:
        if best.setdefault(each.fact.name, each) is not each:
            best[each.fact.name].shown_by += each.shown_by
    checks.update({name: ("failed", "allowed" if name in options.allow else "") for name in best})
    ordered = sorted((best[name] for name in FAMILY_OF if name in best), key=lambda each: -_RANK[each.severity])
    findings = [each for each in ordered if each.fact.name not in options.allow]
    return Verdict(findings, [each for each in ordered if each not in findings], checks, list(dict.fromkeys(notes)))


def _fold(graded: list[Graded], allow: Collection[str]) -> Iterator[tuple[str, str]]:
    """Take the mere consequences out of `graded`, and yield the name of each with that of its cause."""
    for name, consequences in FOLDS.items():
        cause = next((each for each in graded if each.fact.name == name), None)
        if cause is None or name in allow:
            continue
        for each in [each for each in graded if each.fact.name in consequences]:
            if _RANK[each.severity] <= _RANK[cause.severity] and _explains(cause.fact, each.fact):
                graded.remove(each)
                cause.shown_by += each.shown_by
                yield each.fact.name, name


def _statuses(statements: list[Statement], names: list[str]) -> dict[str, tuple[str, str]]:
    checks = dict.fromkeys(names, ("not-checked", "no scenario ran to its end"))
    checks.update({each.name: ("passed", "") for each in statements if isinstance(each, Passed)})
    # A check that could look at only part of the matrix has not passed.
    checks.update({each.name: ("not-checked", each.reason) for each in statements if isinstance(each, Unchecked)})
    return {name: checks[name] for name in names}
