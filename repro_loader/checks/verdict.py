"""Turn facts into findings. These tables alone decide severity, `strict`, `allow` and what folds into what."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from repro_loader.checks.statements import Fact, Note, Passed, Statement, Unchecked
from repro_loader.scenario.names import FAMILY_OF
from repro_loader.scenario.options import Options

Severity = Literal["note", "warning", "error"]
_RANK = {"note": 0, "warning": 1, "error": 2}

WARNINGS = {"worker-count-dependent", "world-size-dependent", "seed-ignored", "memory-per-worker"}

# What makes a fact less than its name says, and the words that tell the user why.
CIRCUMSTANCES: dict[str, tuple[Severity, str]] = {
    "textbook": (
        "note",
        "Augmentation draws from the global generators, so it changes with the worker and rank count, and ranks that "
        "are seeded alike share its streams. That is torch's usual recipe; reference.SeededDataset avoids it.",
    ),
    "habit": (
        "note",
        "Later epochs depend on how much of the first was read; reference.FixedWorkerLoader avoids that.",
    ),
    "worker-order": ("note", "The order of samples changes with the worker count; their content does not."),
    "rank-order": ("note", "The order of samples changes with the rank count; their content does not."),
    "needs-same-seeding": ("warning", 'It goes away if all ranks are seeded alike; if yours are, pass seeding="same".'),
    "needs-per-rank-seeding": (
        "warning",
        'It goes away if each rank is seeded with seed + rank; if yours are, pass seeding="per-rank".',
    ),
    "ranks-seeded-alike": ("warning", "The pipeline's own code gives the ranks equal seeds."),
    "directory-order": ("warning", "Sort the listing."),
    "out-of-order": ("warning", "The loader asks for this with in_order=False."),
    "shuffled-once": ("warning", "That is harmless for evaluation; training usually wants a new order each epoch."),
    "fixed-noise": ("warning", "That is right for an evaluation set, and wrong for training."),
    "discovered": ("warning", "This matters only if the loader is ever used with spawned workers."),
    "unseen-lock": ("warning", "It may be a kind of lock that cannot be observed."),
    "partial-batches": ("warning", "Each worker ends on a partial batch of its own, which len() does not count."),
    "exact-coverage": ("warning", "Exact coverage cannot avoid this, so keep collectives out of that loop."),
    "same-tail": ("warning", "Shuffle before cutting the tail off."),
    "re-augmented": ("warning", "The state does not cover the random generators."),
    "empty-pass": ("warning", "A loop over epochs would skip one."),
    "library-state": (
        "warning",
        "The state belongs to a library's dataset or sampler; this matters only if you save it.",
    ),
}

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

    @property
    def remark(self) -> str:
        return CIRCUMSTANCES[self.fact.circumstance][1] if self.fact.circumstance else ""


@dataclass
class Verdict:
    findings: list[Graded]
    allowed: list[Graded]
    checks: dict[str, tuple[str, str]]  # name: (status, reason)
    notes: list[str]


def _grade(fact: Fact, strict: bool) -> Graded:
    usual: Severity = "warning" if fact.name in WARNINGS else "error"
    return Graded(fact, "error" if strict else CIRCUMSTANCES[fact.circumstance][0] if fact.circumstance else usual)


def decide(statements: Iterable[Statement], options: Options, names: Iterable[str]) -> Verdict:
    """`names` are the checks that were asked for."""
    statements, names = list(statements), list(names)
    graded = [_grade(each, options.strict) for each in statements if isinstance(each, Fact) and each.name in names]
    graded.sort(key=lambda each: (-_RANK[each.severity], bool(each.fact.circumstance), each.fact.runs[0].scenario.size))
    notes = [each.text for each in statements if isinstance(each, Note)]
    notes += [each.remark for each in graded if each.severity == "note"]
    graded = [each for each in graded if each.severity != "note"]
    checks = _statuses(statements, names)
    checks.update({each.fact.name: ("failed", "") for each in graded})
    for name, consequences in FOLDS.items():
        cause = next((each for each in graded if each.fact.name == name and name not in options.allow), None)
        for each in graded[:] if cause else ():
            weaker = cause and _RANK[each.severity] <= _RANK[cause.severity] and each.fact.name in consequences
            if cause and weaker and _explains(cause.fact, each.fact):
                graded.remove(each)
                if not any(other.fact.name == each.fact.name for other in graded):
                    checks[each.fact.name] = ("failed", f"a consequence of {name}")
    best = {each.fact.name: each for each in reversed(graded)}
    ordered = sorted((best[name] for name in FAMILY_OF if name in best), key=lambda each: -_RANK[each.severity])
    allowed = [each for each in ordered if each.fact.name in options.allow]
    checks.update({each.fact.name: ("failed", "allowed") for each in allowed})
    return Verdict([each for each in ordered if each not in allowed], allowed, checks, list(dict.fromkeys(notes)))


def _statuses(statements: list[Statement], names: list[str]) -> dict[str, tuple[str, str]]:
    checks = dict.fromkeys(names, ("not-checked", "no scenario ran to its end"))
    checks.update({each.name: ("passed", "") for each in statements if isinstance(each, Passed)})
    # A check that could look at only part of the matrix has not passed.
    checks.update({each.name: ("not-checked", each.reason) for each in statements if isinstance(each, Unchecked)})
    return {name: checks[name] for name in names}
