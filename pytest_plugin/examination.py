"""Check a loader that nobody asked to have checked, and so hold it only to what it was evidently meant for."""

from __future__ import annotations

import os
import time
from typing import Any

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.single_gpu import ignores_ranks
from repro_loader.checks.statements import Fact, Note, Statement, Unchecked
from repro_loader.investigation.gathering import gather
from repro_loader.investigation.reporting import make_report
from repro_loader.report.model import Report
from repro_loader.scenario.names import FAMILIES, FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.scenario.profiles import PROFILES
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Batch, Failure
from repro_loader.trace.trace import Trace

from .capture import Capture
from .marker import Choices

_TRIAL_BATCHES = 32


class CannotRun(Exception):
    """The loader does not work away from its test, which says nothing against it."""


def obstacle(found: Capture) -> str:
    gone = next((path for path in found.paths if not os.path.exists(path)), None)
    return found.obstacle or (f"{gone} was gone when the test ended" if gone else "")


def examine(found: Capture, choices: Choices) -> Report:
    began = time.monotonic()
    narrowed, remarks = _try_out(found, choices)
    options = Options.parse({**choices.options, **narrowed})
    evidence, statements = gather(found.target, options, FAMILIES)
    for trace in evidence.traces:
        if trace.scenario.experiment == "scout" and trace.scenario.processes <= 1 + found.workers:
            _require_completed(trace)
    for fact in statements:
        if isinstance(fact, Fact) and _needs_spawn(fact):
            fact.circumstance = "discovered"
    seconds = time.monotonic() - began
    return make_report([found.title], options, statements + remarks, [*FAMILY_OF], evidence.traces, seconds)


def _needs_spawn(fact: Fact) -> bool:
    return fact.name == "unpicklable" or (fact.name == "crash" and fact.runs[0].scenario.start != "fork")


def _error(trace: Trace | None) -> str:
    return next((failure.error for failure in trace.of(Failure)), "it hangs") if trace else "it hangs"


def _require_completed(trace: Trace | None) -> None:
    if not (trace and trace.completed):
        raise CannotRun(f"it does not run outside its test ({_error(trace)})")


def _try_out(found: Capture, choices: Choices) -> tuple[dict[str, Any], list[Statement]]:
    """Run the loader much as its test did. Return options that keep it within its range, and what they leave out."""
    options = Options.parse({**choices.options, "ranks": None, "replicas": None})
    usual = Scenario(workers=min(found.workers, 2), seed=options.seed, epochs=1, max_batches=_TRIAL_BATCHES)
    alone, spread = usual.but(workers=0), usual.but(ranks=2)
    evidence, _ = gather(found.target, options, [], list(dict.fromkeys((usual, alone, spread))))
    _require_completed(trace := evidence.tried(usual))
    if trace and not trace.of(Batch):
        raise CannotRun("it yields no batches outside its test")
    narrowed: dict[str, Any] = {}
    remarks: list[Statement] = []
    if not evidence.find(alone) and "workers" not in choices.own:
        narrowed["workers"] = [count for count in options.workers or PROFILES[options.profile].workers if count] or 1
        remarks.append(Note(f"Not run without workers, which it seems to need ({_error(evidence.tried(alone))})."))
    if "ranks" not in choices.own and (reason := _why_single(found, evidence, spread)):
        narrowed |= {"ranks": 1, "replicas": None}
        hint = f"ranks were not varied: {reason}; if it is meant for several, mark the test with ranks=[1, 2]"
        names = ("shard-overlap", "missing-samples", "uneven-ranks", "world-size-dependent")
        remarks += [Unchecked(name, hint) for name in names]
    return narrowed, remarks


def _why_single(found: Capture, evidence: Evidence, spread: Scenario) -> str:
    if evidence.find(spread):
        return "the loader takes no notice of them" if ignores_ranks(evidence) else ""
    return "" if found.has_distributed_sampler else f"the loader fails on two ({_error(evidence.tried(spread))})"
