"""Turn statements into findings. Severity, `strict`, `allow`, `require` and folding are all applied here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from repro_loader.checks.outcomes import Blind, Held, Note, Severity, Statement, Unexamined, Violated
from repro_loader.checks.registry import FINDINGS
from repro_loader.history.trace import Trace
from repro_loader.report.results import CheckResult
from repro_loader.settings.names import FAMILIES
from repro_loader.settings.options import Options

_GRAVITY = {"note": 0, "warning": 1, "error": 2}


@dataclass(eq=False)
class Graded:
    fact: Violated
    severity: Severity
    shown_by: list[Trace]  # the runs with this fault, or with one of its consequences

    @property
    def remark(self) -> str:
        return self.fact.circumstance.remark if self.fact.circumstance else ""


@dataclass
class Verdict:
    findings: list[Graded]
    allowed: list[Graded]
    checks: dict[str, CheckResult]
    notes: list[str]
    unmet: list[str]  # the checks that were required and have not passed

    def has_failed(self, name: str) -> bool:
        return name in self.checks and self.checks[name].status == "failed"


def decide(statements: Iterable[Statement], options: Options, names: Iterable[str]) -> Verdict:
    """`names` are the checks that were asked for."""
    statements, names = list(statements), list(names)
    graded = [_grade(each, options.strict) for each in statements if isinstance(each, Violated) and each.name in names]
    graded.sort(
        key=lambda each: (-_GRAVITY[each.severity], bool(each.fact.circumstance), each.fact.runs[0].scenario.size)
    )
    notes = [each.text for each in statements if isinstance(each, Note)]
    notes += [each.remark for each in graded if each.severity == "note"]
    graded = [each for each in graded if each.severity != "note"]
    checks = _statuses(statements, names)
    causes = {each: cause for each in graded if (cause := _cause_of(each, graded, options.allow))}
    best: dict[str, Graded] = {}
    for each in graded:
        root = each
        while root in causes:
            root = causes[root]
        if best.setdefault(root.fact.name, root) is not each:
            best[root.fact.name].shown_by += each.shown_by
        checks[each.fact.name] = CheckResult(each.fact.name, "failed", f"a consequence of {root.fact.name}")
    checks.update({name: CheckResult(name, "failed", "allowed" if name in options.allow else "") for name in best})
    ordered = sorted((best[name] for name in FINDINGS if name in best), key=lambda each: -_GRAVITY[each.severity])
    return Verdict(
        findings=[each for each in ordered if each.fact.name not in options.allow],
        allowed=[each for each in ordered if each.fact.name in options.allow],
        checks=checks,
        notes=list(dict.fromkeys(notes)),
        unmet=list(dict.fromkeys(_unmet(options.require, checks))),
    )


def _grade(fact: Violated, strict: bool) -> Graded:
    rule = fact.circumstance or FINDINGS[fact.name]
    return Graded(fact, "error" if strict else rule.severity, [fact.runs[0], *fact.also])


def _cause_of(consequence: Graded, graded: list[Graded], allow: Collection[str]) -> Graded | None:
    """Only the gravest and simplest fact of each finding can be a cause, since that is the one which is reported."""
    speakers = {each.fact.name: each for each in reversed(graded)}
    for cause in (speakers[name] for name in FINDINGS if name in speakers and name not in allow):
        finding = FINDINGS[cause.fact.name]
        can_explain = (
            consequence.fact.name in finding.folds and _GRAVITY[cause.severity] >= _GRAVITY[consequence.severity]
        )
        if can_explain and finding.explains(cause.fact, consequence.fact):
            return cause
    return None


def _statuses(statements: list[Statement], names: list[str]) -> dict[str, CheckResult]:
    """Each kind of statement outweighs those before it. Among passes, one on a part does."""
    said = [CheckResult(name, "not-checked", "no scenario ran to its end") for name in names]
    unexamined = sorted((each for each in statements if isinstance(each, Unexamined)), key=lambda each: each.applies)
    said += [CheckResult(each.name, "not-checked", each.reason, each.applies) for each in unexamined]
    passes = sorted((each for each in statements if isinstance(each, Held)), key=lambda each: bool(each.part))
    said += [CheckResult(each.name, "passed", part=each.part) for each in passes]
    said += [CheckResult(each.name, "not-checked", each.reason) for each in statements if isinstance(each, Blind)]
    return {each.name: each for each in said if each.name in names}


def _unmet(required: Collection[str], checks: dict[str, CheckResult]) -> Iterator[str]:
    """A family has passed if its essential checks have, or any one where it has none, and no check of it has failed."""
    for wanted in required:
        states = {
            name: checks[name].status if name in checks else "not-checked" for name in FAMILIES.get(wanted, [wanted])
        }
        needed = [name for name in states if FINDINGS[name].essential]
        if not needed and "passed" not in states.values():
            needed = list(states)
        yield from (
            name for name, state in states.items() if state == "failed" or (state != "passed" and name in needed)
        )
