"""Who delivered which sample in an epoch, and which samples came twice or never."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from repro_loader.checks.coverage import Balance, Epoch, baseline_epoch
from repro_loader.checks.evidence import Evidence
from repro_loader.samples.diff import Tally, distinct
from repro_loader.trace.rows import concatenated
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
    if not trace.epochs or not evidence.plain or not evidence.baseline.epochs:
        return "no run to compare with has ended" if trace.epochs else "no epoch began"
    if not evidence.identity.reliable:
        return evidence.identity.doubt
    maps = []
    for number in range(min(len(trace.epochs), _EPOCHS)):
        found = _deliveries(Balance(baseline_epoch(evidence, number), Epoch(evidence.identity, trace, number)))
        maps += [_draw(found, number)] if len(found.expected) else []
    return max(maps, key=lambda each: each.repeated + each.missing) if maps else "nothing was delivered"


def _deliveries(balance: Balance) -> _Deliveries:
    usual, ours = balance.usual, balance.ours
    complete = usual.table.complete and ours.table.complete and ours.trace.completed
    everything = concatenated([usual.names, ours.names, balance.lost] if complete else [ours.names])
    names = distinct(everything)
    # Digests have no order of their own, so they take that of the baseline.
    order = np.arange(len(names)) if ours.identity.is_exact else np.argsort(np.unique(everything, return_index=True)[1])
    column_of = np.argsort(order)
    readers = ours.table.by_worker().items()

    @functools.cache
    def label(column: int) -> str:
        name = names[order[column]]
        return (usual if name in usual.names else ours).label(name)

    return _Deliveries(
        by_reader={str(reader): column_of[np.searchsorted(names, ours.names[rows])] for reader, rows in readers},
        expected=Tally.of(usual.due).count_of(names[order]).clip(min=1),
        name=label,
        complete=complete,
    )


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
            label = ""
            if singly:
                label = f"sample {name(first)}" if first == last else f"samples {name(first)} to {name(last)}"
            yield Cell(kind, 100 * stretch[0][0] / len(columns), 100 * len(stretch) / len(columns), label)
