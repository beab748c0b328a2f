"""Call the checks, and apply the rules that hold for all of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from repro_loader.checks.caches import remarks_on_caches
from repro_loader.checks.check import Check
from repro_loader.checks.circumstances import AT_OTHER_WORKER_COUNTS, ON_SEVERAL_NODES
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Aside, Blind, Note, Statement, Statements, Violated, violations
from repro_loader.history.events import Batch, Ignored, OwnWorkers, ProbeFailed, WriteRefused
from repro_loader.ledger.account import UNREAD
from repro_loader.settings.names import BY_COUNT
from repro_loader.wording import counted, listed


def judge(evidence: Evidence, checks: Sequence[Check]) -> list[Statement]:
    statements: list[Statement] = []
    loaders = evidence.by_loader()
    for check in checks:
        for number, each in enumerate(loaders if check.by_loader else [evidence], 1):
            said = list(check.judge(each))
            if strays := {one.name for one in said if not isinstance(one, Note)} - {*check.names}:
                raise ValueError(f"a check of {check.family} speaks of {listed(strays)}, which it has not declared")
            said = list(_apart_from_controls(each, said))
            statements += said if each is evidence else [_about_loader(one, number, len(loaders)) for one in said]
        statements += _gaps(evidence, check)
    if not evidence.completed:  # Each check's own reason would only hide this one.
        statements = [each for each in statements if isinstance(each, (Violated, Note))]
    if evidence.plain and evidence.baseline.stops_by_itself:
        statements = list(map(_with_advice_for_a_script_that_stops, statements))
    return [*(_at_the_scripts_workers(evidence, each) for each in statements), *_remarks(evidence)]


def _with_advice_for_a_script_that_stops(statement: Statement) -> Statement:
    """No option of ours would make it read further."""
    if not isinstance(statement, Blind):
        return statement
    reason = "the script stops before the end of an epoch; let it train on a whole one"
    return dataclasses.replace(statement, reason=statement.reason.replace(UNREAD, reason))


def _about_loader(statement: Statement, number: int, count: int) -> Statement:
    if isinstance(statement, Violated):
        which = f"loader {number} of the {count} whose batches each step joins, in the order that they are started"
        return dataclasses.replace(statement, witness=[which, *statement.witness])
    return statement


def _at_the_scripts_workers(evidence: Evidence, statement: Statement) -> Statement:
    """An error is a fault of the script as its user runs it. Counts are told apart as none, one or several."""
    own = {min(event.count, 2) for _, event in evidence.events(OwnWorkers, evidence.traces)}
    if not isinstance(statement, Violated) or statement.circumstance or evidence.options.workers or not own:
        return statement
    trace = statement.runs[0]
    shown_at = {min(each.scenario.workers, 2) for each in (trace, *statement.also)}
    # A check names the smallest run with a fault, which says nothing of more workers. Only a failure shows in each run.
    if own & shown_at or statement.name in BY_COUNT or (trace.completed and min(shown_at) < max(own)):
        return statement
    if not all(evidence.ask(trace.scenario.but(workers=count)) for count in own):
        return statement
    return dataclasses.replace(statement, circumstance=AT_OTHER_WORKER_COUNTS)


def _apart_from_controls(evidence: Evidence, statements: list[Statement]) -> Statements:
    """A run on nodes that nobody asked for has a rank count of its own, and answers only for what the nodes cause."""
    shown = {(fact.name, trace) for fact in violations(statements) for trace in (fact.runs[0], *fact.also)}
    for each in statements:
        if isinstance(each, Violated) and each.runs[0].scenario.control:
            continue
        if not isinstance(each, Violated) or not evidence.is_on_unasked_nodes(each.runs[0]):
            yield each
        else:
            one_node = each.runs[0].scenario.but(nodes=1)
            control = one_node if evidence.tried(one_node) else one_node.but(control=True)
            evidence.ask(control)
            if (each.name, evidence.tried(control)) not in shown:
                yield dataclasses.replace(each, circumstance=each.circumstance or ON_SEVERAL_NODES)


def _gaps(evidence: Evidence, check: Check) -> Statements:
    """A check has not passed if its probe failed, if counts that it needs did not run, or if a write was refused."""
    failed = {event.probe: event.error for _, event in evidence.events(ProbeFailed, evidence.traces)}
    refusals = [event for _, event in evidence.events(WriteRefused, evidence.traces)]
    for finding in check.findings:
        for probe in failed.keys() & finding.probes:
            yield Blind(finding.name, f"the {probe} probe of repro-loader failed: {failed[probe]}")
        for factor in finding.varies:
            if counts := _counts_that_did_not_run(evidence, factor):
                reason = f"it did not run with {listed(counted(count, factor[:-1]) for count in counts)}"
                yield Blind(finding.name, reason, of_ranks=factor == "ranks")
        if refusals:
            yield Blind(finding.name, refusals[0].explanation)


def _counts_that_did_not_run(evidence: Evidence, factor: str) -> list[int]:
    """Of the profile's counts a pipeline may refuse some, as long as it runs on several ranks."""
    ran = {getattr(trace.scenario, factor) for trace in evidence.plain if not trace.scenario.control}
    failed = {getattr(trace.scenario, factor) for trace in evidence.traces if not trace.scenario.control} - ran
    options = evidence.options
    if asked := (options.ranks or options.virtual_ranks) if factor == "ranks" else options.workers:
        return sorted(failed & set(asked))
    return sorted(failed) if factor == "ranks" and not any(trace.is_distributed for trace in evidence.plain) else []


def _remarks(evidence: Evidence) -> Statements:
    if not evidence.plain or evidence.baseline.scenario.virtual:
        return
    yield from remarks_on_caches(evidence.traces)
    baseline = evidence.baseline
    matched = {event.name for _, event in evidence.events(Ignored, evidence.traces)}
    for name in evidence.options.ignore:
        if name not in matched and (batches := baseline.of(Batch)):
            fields = listed(filter(None, batches[0].fields), 12) or "none with a name"
            yield Note(f"ignore={name!r} matches no field, so it has no effect; the batches have the fields {fields}.")
    if baseline.built.has_set_epoch:
        yield Aside("The harness called set_epoch; a generator function as the target would check your own loop too.")
    if baseline.truncated and not baseline.stops_by_itself:
        read = counted(max(each.read for each in baseline.epochs[0]), "batch")
        beyond = " Beyond them: indices requested, contents not checked." if baseline.epochs[0][0].listed else ""
        yield Aside(f"The data is long or endless, so each rank read its first {read}; see max_batches=.{beyond}")
