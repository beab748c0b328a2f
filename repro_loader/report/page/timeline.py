"""When each rank and worker of a run fetched, was delayed, or was inside a section."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from repro_loader.checks.locks import overlapping_visits
from repro_loader.history.events import Batch, Delay, EpochStart, Event, Fetch, reader_name
from repro_loader.history.trace import Trace
from repro_loader.wording import counted, listed

_MOST_LANES = 64
_MOST_SINGLE_MARKS = 1500  # beyond this, marks that nearly touch are drawn as one
_COLUMNS = 4000  # for all lanes together, which bounds the number of merged marks
_KINDS = ("fetch", "batch", "delay", "section", "overlap")


class _Span(NamedTuple):
    kind: str
    reader: Event
    began: int
    ended: int
    label: str


@dataclass
class Mark:
    kind: str
    left: float  # like `width`, a percentage
    width: float
    label: str


@dataclass
class Lane:
    name: str
    marks: list[Mark]
    epochs: list[tuple[float, int]]
    counts: str  # in words, for a reader who cannot see the marks


@dataclass
class Timeline:
    lanes: list[Lane]
    ticks: list[tuple[float, str]]
    kinds: list[str]
    first_overlap: str
    overlap_count: int
    hidden_lanes: int


def timeline_of(trace: Trace) -> Timeline | None:
    overlaps = list(overlapping_visits(trace))
    spans = list(_spans(trace))
    for one, other in overlaps:
        label = f"{one.who} and {other.who} are both inside {one.name}"
        spans += [_Span("overlap", each, other.entered, min(one.left, other.left), label) for each in (one, other)]
    if not spans:
        return None
    zeros = _zeros(trace, spans)
    length = max(1, *(span.ended - zeros[span.reader.rank] for span in spans))
    by_reader: dict[tuple[int, int | None], list[_Span]] = defaultdict(list)
    for span in spans:
        by_reader[span.reader.rank, span.reader.worker].append(span)
    involved = {(span.reader.rank, span.reader.worker) for span in spans if span.kind == "overlap"}
    readers = sorted(by_reader, key=lambda reader: (reader[0], -1 if reader[1] is None else reader[1]))
    shown = set(sorted(readers, key=lambda reader: reader not in involved)[:_MOST_LANES])
    gap = 100 * len(shown) / _COLUMNS if len(spans) > _MOST_SINGLE_MARKS else None
    lanes = []
    for rank, worker in (reader for reader in readers if reader in shown):
        own, zero = by_reader[rank, worker], zeros[rank]
        starts = [start for start in trace.of(EpochStart) if start.rank == rank and worker is None][:20]
        epochs = [(100 * max(0, start.time - zero) / length, start.epoch) for start in starts]
        lanes.append(Lane(reader_name(rank, worker), _marks(own, zero, length, gap), epochs, _counts(own)))
    first = "".join(
        f"{one.who} and {other.who} are both inside {one.name} at {(other.entered - zeros[other.rank]) / 1e6:.2f} ms"
        for one, other in overlaps[:1]
    )
    kinds = [kind for kind in _KINDS if any(span.kind == kind for span in spans)]
    return Timeline(lanes, _ticks(length), kinds, first, len(overlaps), len(readers) - len(shown))


def _spans(trace: Trace) -> Iterator[_Span]:
    for fetch in trace.of(Fetch):
        positions = [sample.position for sample in fetch.samples[:9] if sample.position is not None]
        more = "..." if len(positions) > 8 else ""
        samples = f": samples {', '.join(map(str, positions[:8]))}{more}" if positions else ""
        yield _Span("fetch", fetch, fetch.began or fetch.time, fetch.time, f"fetch {fetch.number}{samples}")
    for batch in trace.of(Batch):
        yield _Span("batch", batch, batch.time, batch.time, f"a batch of epoch {batch.epoch} arrives")
    for delay in trace.of(Delay):
        yield _Span("delay", delay, delay.began, delay.time, f"injected delay: {delay.point}")
    for visit in trace.sections:
        locks = listed(lock.name for lock in visit.locks) or "no lock"
        yield _Span("section", visit, visit.entered, visit.left, f"inside {visit.name}, holding {locks}")


def _zeros(trace: Trace, spans: list[_Span]) -> dict[int, int]:
    """Return each rank's time zero. It is the same for all, unless they are on hosts with different clocks."""
    firsts: dict[int, int] = {}
    times = [(span.reader.rank, span.began) for span in spans] + [(e.rank, e.time) for e in trace.of(EpochStart)]
    for rank, time in times:
        firsts[rank] = min(time, firsts.get(rank, time))
    one_clock = max(firsts.values()) - min(firsts.values()) <= (trace.seconds + 1) * 1e9
    return dict.fromkeys(firsts, min(firsts.values())) if one_clock else firsts


def _marks(spans: list[_Span], zero: int, length: int, gap: float | None) -> list[Mark]:
    marks: list[Mark] = []
    for span in sorted(spans, key=lambda span: (_KINDS.index(span.kind), span.began)):
        left, width = 100 * (span.began - zero) / length, 100 * (span.ended - span.began) / length
        if gap is None:
            marks.append(Mark(span.kind, left, width, f"{span.label[:200]} ({(span.ended - span.began) / 1e6:.3g} ms)"))
        elif marks and (last := marks[-1]).kind == span.kind and left - (last.left + last.width) < max(gap, 0.2):
            last.width = max(last.width, left + width - last.left)
        else:
            marks.append(Mark(span.kind, left, width, ""))
    return marks


def _counts(spans: list[_Span]) -> str:
    kinds = [span.kind for span in spans]
    return ", ".join(counted(kinds.count(kind), kind) for kind in _KINDS if kind in kinds)


def _ticks(length: int) -> list[tuple[float, str]]:
    power = 10 ** math.floor(math.log10(max(1, length / 6)))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power * 6 >= length)
    unit, name = (1e9, "s") if length > 2e9 else (1e6, "ms")
    return [(100 * time / length, f"{time / unit:g} {name}") for time in range(0, int(0.93 * length) + 1, step)]
