"""Nothing may grow with every epoch or every loader, and workers should not each hold all the data."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from repro_loader.checks.check import FindingType, or_use, rule
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Blind, Held, Statements, Unexamined, Violated, held, part_of
from repro_loader.checks.shapes import Shapes
from repro_loader.history.events import Census, Loader, PrivateMemory
from repro_loader.history.trace import Trace
from repro_loader.ledger.account import UNREAD
from repro_loader.settings.limits import CENSUSES
from repro_loader.settings.perturbations import CountResources
from repro_loader.settings.profiles import PROFILES
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import counted

# A cache is bounded, so only what still grows after so many passes is a leak.
_PASSES_TO_FILL_A_CACHE = 32
# A forked worker dirties about 10 MB by itself.
_NOTABLE_BYTES = 40 * 2**20
# Data that is split between the workers shrinks to less than this share as they are added.
_SHRINKS_TO = 0.8


def plan(shapes: Shapes) -> Iterator[Scenario]:
    with_workers = shapes.with_workers[:1] if shapes.profile.thorough and not shapes.costly else []
    for trace in (shapes.small, *with_workers):
        yield shapes.brief(trace, CountResources(), epochs=CENSUSES, skim=0)


@FindingType(
    "leak",
    meaning="Processes, threads, descriptors or shared memory still grow after 32 epochs, or 32 loaders.",
    fix="Close what each fetch opens, and stop what each epoch starts.",
    essential=True,
    probes=("census",),
)
@rule(plan)
def _leak(evidence: Evidence) -> Statements:
    """Follow up each growth with a long run, one at a time, until one is confirmed."""
    yield Unexamined("leak", f"no run had enough epochs; a program must train for {CENSUSES}")
    for trace in evidence.runs_with(CountResources):
        if not trace.completed or trace.scenario.epochs > CENSUSES:
            continue
        growing = {censuses[0].moment for censuses in _series(trace) if _growth(trace, censuses)}
        if _may_be_stranded(trace) and (not growing or not evidence.plain or evidence.baseline.truncated):
            yield Blind("leak", f"no pass got to clean up, since {UNREAD}")
            continue
        # What each epoch leaves behind, each loader does too, so the epoch is the nearer cause.
        for moment in (each for each in ("epoch", "discarded") if each in growing):
            extent = evidence.baseline.scenario.extent if _may_be_stranded(trace) else trace.scenario.extent
            scenario = trace.scenario.but(epochs=_PASSES_TO_FILL_A_CACHE + CENSUSES, extent=extent)
            if not (longer := evidence.ask(scenario.plus(CountResources(rebuilds=moment == "discarded")))):
                yield Blind("leak", "something grows over a few passes, and a longer run did not end")
                return
            if facts := [fact for censuses in _series(longer) if (fact := _growth(longer, censuses))]:
                yield dataclasses.replace(facts[0], runs=[longer, trace])
                return
        if _series(trace) or _was_rebuilt(trace):
            yield Held("leak", part_of([trace]))


def _may_be_stranded(trace: Trace) -> bool:
    """Only a plain loader over indices keeps nothing of its own from the start of a pass to its end."""
    is_plain = trace.built.kind in ("loader", "dataset", "sampler") and not trace.is_endless
    return trace.truncated and (not is_plain or any(loader.stream for loader in trace.of(Loader)))


def _was_rebuilt(trace: Trace) -> bool:
    """A rank stops building as soon as a discarded pipeline has left nothing behind."""
    return sum(census.moment == "discarded" for census in trace.of(Census)) > 1


def _series(trace: Trace) -> list[list[Census]]:
    found = defaultdict(list)
    for census in trace.of(Census):
        found[census.pid, census.moment].append(census)
    return [censuses[-CENSUSES:] for censuses in found.values() if len(censuses) >= CENSUSES]


def _growth(trace: Trace, censuses: list[Census]) -> Violated | None:
    first, last = censuses[0], censuses[-1]
    for kind in last.held:
        counts = [sum(census.held[kind].values()) for census in censuses]
        if all(later > earlier for earlier, later in pairwise(counts)):
            what = _what_grows(first.held[kind], last.held[kind])
            step = "each epoch" if last.moment == "epoch" else "each loader that is built, used and discarded"
            held = f"{last.who} holds {' then '.join(map(str, counts))} {kind}"
            witness = [f"after {_PASSES_TO_FILL_A_CACHE} passes {held}; what grows is {what}"]
            return Violated("leak", f"The number of {kind} grows with {step}.", [trace], witness)
    return None


def _what_grows(before: dict[str, int], after: dict[str, int]) -> str:
    """Things that differ only in their numbers, such as pipes or temporary files, count as one kind."""
    kinds = defaultdict(list)
    for description in (Counter(after) - Counter(before)).elements():
        kinds[re.sub(r"\d+", "", description)].append(description)
    grown = max(kinds.values(), key=len)
    return grown[-1] if len(set(grown)) == 1 else f"{grown[-1]} and its like"


@FindingType(
    "memory-per-worker",
    meaning="Each worker holds a private copy of the data.",
    fix=or_use("Keep the data in arrays, which workers share, or load only each worker's part.", "PackedList"),
    severity="warning",
    probes=("memory", "loaders"),
)
@rule()
def _memory(evidence: Evidence) -> Statements:
    smallest: dict[int, tuple[Trace, int]] = {}
    for trace in evidence.plain:
        peaks: dict[int | None, int] = defaultdict(int)
        for reading in trace.of(PrivateMemory):
            peaks[reading.worker] = max(peaks[reading.worker], reading.size)
        if peaks and trace.scenario.ranks == evidence.plain[0].scenario.ranks:
            smallest.setdefault(trace.workers or 0, (trace, min(peaks.values())))
    if len(smallest) > 1:
        (few, usual), (many, each) = smallest[min(smallest)], smallest[max(smallest)]
        if each >= _NOTABLE_BYTES and each >= _SHRINKS_TO * usual:
            message = f"Each worker holds about {each >> 20} MB of its own, however many workers there are."
            witness = [
                f"with {counted(trace.workers or 0, 'worker')}, each holds {size >> 20} MB"
                for trace, size in ((few, usual), (many, each))
            ]
            yield Violated("memory-per-worker", message, [many, few], witness)
    is_small = False
    if len(smallest) == 1 and PROFILES[evidence.options.profile].thorough and not evidence.options.workers:
        ((trace, size),) = smallest.values()
        if not (is_small := size < _NOTABLE_BYTES):
            evidence.ask(trace.scenario.but(workers=1 if trace.scenario.workers > 1 else 2))
    measured = [trace for trace, _ in smallest.values()] if len(smallest) > 1 or is_small else []
    reason = evidence.or_quick("it needs two worker counts above 0, forked, on Linux")
    yield held("memory-per-worker", measured, reason, applies=bool(evidence.showing(Loader)))
