"""What can still be said once the budget has ended the runs early."""

from __future__ import annotations

from collections.abc import Sequence

from repro_loader.checks.check import Check
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.checks.outcomes import Blind, Note, Statement, Violated
from repro_loader.settings.perturbations import Join
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import listed

# These speak only of the runs that were made.
_OF_EACH_RUN = ("crash", "hang")


def within_budget(
    statements: list[Statement],
    confirmed: list[Statement],
    evidence: Evidence,
    checks: Sequence[Check],
    unstarted: Sequence[Scenario],
) -> list[Statement]:
    """`confirmed` is the last judgement for which every run that a check asked for was made."""
    reason = f"the budget of {evidence.options.budget:g} s was spent"
    waiting = {name for check in checks if _asks_for_more(evidence, check) for name in check.names}
    lacking = {name for check in checks if _lacks_a_run(evidence, check, unstarted) for name in check.names}
    # The run that a check waits for may clear what it has seen.
    unconfirmed = [each for each in statements if isinstance(each, Violated) and each.name in waiting]
    kept = [each for each in statements if not (isinstance(each, Violated) and each.name in waiting)]
    kept += [each for each in confirmed if isinstance(each, Violated) and each.name in waiting]
    shown = {each.name for each in kept if isinstance(each, Violated)}
    suspected = {each.name for each in unconfirmed if not each.circumstance} - shown
    unchecked = ((waiting | lacking) - set(_OF_EACH_RUN)) | suspected
    # Each check's own reason, such as that only one rank ran, would hide this one.
    kept += [Blind(name, reason) for name in unchecked]
    hint = f" There are unconfirmed signs of {listed(sorted(suspected))}." if suspected else ""
    return [*kept, Note(f"Some runs were not made: {reason}.{hint}")]


def _asks_for_more(evidence: Evidence, check: Check) -> bool:
    evidence.wanted = []
    judge(evidence, [check])
    return bool(evidence.wanted)


def _lacks_a_run(evidence: Evidence, check: Check, unstarted: Sequence[Scenario]) -> bool:
    """Any check may find its fault in a plain run. An experiment or a resume serves only those that planned it."""
    for scenario in (each for each in unstarted if not each.has(Join)):
        planners = evidence.planners.get(scenario, ()) if not scenario.is_plain else ()
        if not planners or check.family in planners:
            return True
    return False
