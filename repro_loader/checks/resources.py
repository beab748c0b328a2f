"""Nothing may grow with every epoch or every loader, and workers should not each hold all the data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Statements, status
from repro_loader.trace.events import Census, PrivateMemory
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted

CENSUSES = 4  # three rises in a row are no lazy start-up
# A forked worker dirties about 10 MB by itself.
_NOTABLE_BYTES = 40 * 2**20


def judge(evidence: Evidence) -> Statements:
    runs = [trace for trace in evidence.experiments("leaks") if trace.completed]
    series = [(trace, counts) for trace in runs for counts in _series(trace) if len(counts) >= CENSUSES]
    for trace, censuses in series:
        yield from _growth(trace, censuses)
    yield status("leak", series, "no run had enough epochs")
    yield from _memory(evidence)


def _series(trace: Trace) -> Iterator[list[Census]]:
    found = defaultdict(list)
    for census in trace.of(Census):
        found[census.pid, census.moment].append(census)
    yield from found.values()


def _growth(trace: Trace, censuses: list[Census]) -> Iterator[Fact]:
    last = censuses[-1]
    # Our own early stop may strand a pipeline's threads and processes.
    cut_short = trace.truncated and trace.built.kind in ("iterable", "loop", "script")
    for kind in () if cut_short else last.counts:
        counts = [census.counts[kind] for census in censuses]
        if all(later > earlier for earlier, later in pairwise(counts)):
            step = "each epoch" if last.moment == "epoch" else "each loader that is built, used and discarded"
            witness = [f"{last.who} holds {' then '.join(map(str, counts))} {kind}, such as {last.examples[kind]}"]
            yield Fact("leak", f"The number of {kind} grows with {step}.", [trace], witness)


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
        # Data that is split shrinks as workers are added.
        if each >= _NOTABLE_BYTES and each >= 0.8 * usual:
            message = f"Each worker holds about {each >> 20} MB of its own, however many workers there are."
            witness = [
                f"with {counted(trace.workers or 0, 'worker')}, each holds {size >> 20} MB"
                for trace, size in ((few, usual), (many, each))
            ]
            yield Fact("memory-per-worker", message, [many, few], witness)
    yield status("memory-per-worker", len(smallest) > 1, "it needs two worker counts above 0, forked, on Linux")
