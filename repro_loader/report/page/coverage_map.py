"""Who delivered which sample in an epoch, and which samples came twice or never."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from repro_loader.checks import sweeps
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import Ledger, ledgers, loaders_in
from repro_loader.scenario.profiles import DETAILED_SAMPLES
from repro_loader.trace.events import reader_name
from repro_loader.trace.trace import Trace
from repro_loader.wording import listed

_MOST_COLUMNS = 240
_MOST_ROWS = 32
_MOST_SINGLE_CELLS = 1500  # beyond this, equal neighbours are drawn as one
_NAMED = 8
_EPOCHS = 3  # that are searched for the one with the most to show
_KINDS = ("", "once", "repeat", "gap")


@dataclass
class _Deliveries:
    """Samples are numbered from 0, in the order of the map's columns."""

    by_reader: dict[str, Any]
    expected: Any  # how often each sample should come
    name: Callable[[int], str]
    complete: bool


@dataclass
class Cell:
    kind: str
    left: float  # like `width`, a percentage
    width: float
    label: str


@dataclass
class Row:
    name: str
    cells: list[Cell]
    count: str


@dataclass
class CoverageMap:
    epoch: int
    size: int
    per_column: int
    rows: list[Row]
    total: Row
    ends: tuple[str, str]  # the names of the first and the last sample
    repeated: int
    repeated_names: str
    missing: int
    missing_names: str
    complete: bool


def coverage_of(evidence: Evidence, trace: Trace) -> CoverageMap | str:
    """Return the map of the epoch with the most repeats and gaps, or why there is none."""
    maps, reason = [], "no epoch began"
    for epoch in range(min(len(trace.epochs), _EPOCHS)):
        swept = sweeps.kind_of(trace) and sweeps.kind_of(trace) == sweeps.kind_of(evidence.reference(trace))
        found = _from_sweeps(evidence, trace, epoch) if swept else _from_ledgers(evidence, trace, epoch)
        if isinstance(found, str):
            reason = found
        elif len(found.expected):
            maps.append(_draw(found, epoch))
        else:
            reason = "nothing was delivered"
    return max(maps, key=lambda each: each.repeated + each.missing) if maps else reason


def _from_ledgers(evidence: Evidence, trace: Trace, epoch: int) -> _Deliveries | str:
    if isinstance(pair := ledgers(evidence, trace, epoch), str):
        return pair
    ours, usual = pair
    if ours.kind == "count":
        return "no field tells the samples apart; pass key= to say where their ids are"
    complete, due = ours.complete and usual.complete and trace.completed, usual.counts()
    items = {item.identity: item for item in (*(usual.items if complete else ()), *ours.items)}
    order = _in_order(ours, [*items, *(_all_indices(trace, epoch) if complete and ours.kind == "index" else ())])
    place = {identity: number for number, identity in enumerate(order)}
    by_reader: dict[str, list[int]] = {}
    for item in sorted(ours.items, key=lambda item: (item.rank, item.worker or 0)):
        by_reader.setdefault(reader_name(item.rank, item.worker), []).append(place[item.identity])

    def name(number: int) -> str:
        return ours.name(items[order[number]]) if order[number] in items else str(order[number])

    expected = np.array([max(1, due[identity]) if ours.kind == "content" else 1 for identity in order], dtype=np.int64)
    return _Deliveries({reader: np.array(places) for reader, places in by_reader.items()}, expected, name, complete)


def _all_indices(trace: Trace, epoch: int) -> range:
    """Even the smallest scenario may leave some out, so they come from the dataset's length, unless it is a part."""
    loader = loaders_in(trace, epoch)[0]
    whole = loader.size == sum(loader.parts) and (loader.size or 0) <= 2 * DETAILED_SAMPLES
    return range(loader.size or 0) if whole else range(0)


def _in_order(ledger: Ledger, identities: list[Hashable]) -> list[Hashable]:
    distinct = list(dict.fromkeys(identities))
    numeric = ledger.kind != "content" and all(str(each).isdecimal() for each in distinct)
    return sorted(distinct, key=lambda each: (len(str(each)), str(each))) if numeric else distinct


def _from_sweeps(evidence: Evidence, trace: Trace, epoch: int) -> _Deliveries | str:
    reference, kind = evidence.reference(trace), sweeps.kind_of(trace)
    ours = sweeps.shares_of(evidence, trace, epoch)
    known, due = sweeps.shares_of(evidence, reference, min(epoch, len(reference.epochs) - 1)).counted()
    samples = np.union1d(known, ours.counted()[0])
    if kind == "content" and len(samples) > 1.5 * len(known):
        return "the samples are random, so their contents do not tell them apart; pass key="
    expected = np.ones(len(samples), dtype=np.int32)
    if kind == "content":
        expected[np.searchsorted(samples, known)] = due
    by_reader = {reader: np.searchsorted(samples, ids) for reader, ids in ours.ids.items()}
    return _Deliveries(by_reader, expected, lambda n: str(samples[n]) if kind in sweeps.READABLE else f"#{n}", True)


def _draw(found: _Deliveries, epoch: int) -> CoverageMap:
    size = len(found.expected)
    counts = np.bincount(np.concatenate([np.empty(0, np.int64), *found.by_reader.values()]), minlength=size)
    repeated, missing = counts > found.expected, (counts < found.expected) & found.complete
    step = -(-size // _MOST_COLUMNS)
    readers = _at_most(found.by_reader, _MOST_ROWS)
    singly = len(readers) * (size // step) <= _MOST_SINGLE_CELLS

    def row(name: str, kinds: Any, count: str) -> Row:
        columns = np.maximum.reduceat(kinds, np.arange(0, size, step)).tolist()
        return Row(name, list(_cells(columns, step, size, found.name, singly)), count)

    rows = []
    for reader, places in readers.items():
        kinds = np.zeros(size, dtype=np.int8)
        kinds[places] = 1 + repeated[places]
        rows.append(row(reader, kinds, f"{len(places):,}"))
    total = row("all together", np.where(missing, 3, (counts > 0) * (1 + repeated)), f"{int(counts.sum()):,}")
    names = [listed(map(found.name, np.flatnonzero(each)[:_NAMED].tolist()), _NAMED) for each in (repeated, missing)]
    ends, faults = (found.name(0), found.name(size - 1)), (int(repeated.sum()), int(missing.sum()))
    return CoverageMap(epoch, size, step, rows, total, ends, faults[0], names[0], faults[1], names[1], found.complete)


def _at_most(by_reader: dict[str, Any], rows: int) -> dict[str, Any]:
    names, step = list(by_reader), max(1, -(-len(by_reader) // rows))
    groups = [names[start : start + step] for start in range(0, len(names), step)]
    return {
        " to ".join(dict.fromkeys((group[0], group[-1]))): np.concatenate([by_reader[name] for name in group])
        for group in groups
    }


def _cells(columns: list[int], step: int, size: int, name: Callable[[int], str], singly: bool) -> Iterator[Cell]:
    for _, group in itertools.groupby(enumerate(columns), key=lambda column: column if singly else column[1]):
        stretch = list(group)
        first, last = stretch[0][0] * step, min(size, (stretch[-1][0] + 1) * step) - 1
        if kind := _KINDS[stretch[0][1]]:
            label = f"sample {name(first)}" if first == last else f"samples {name(first)} to {name(last)}"
            yield Cell(kind, 100 * stretch[0][0] / len(columns), 100 * len(stretch) / len(columns), label * singly)
