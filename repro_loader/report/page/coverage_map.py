"""Who delivered which sample in an epoch, and which samples came twice or never."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from repro_loader.checks.evidence import Evidence
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import concatenated
from repro_loader.ledger.alignment import covered, spans
from repro_loader.ledger.diff import Tally, distinct
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.tokens import Tokens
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
    repeated: Any  # a flag for each sample, like `missing`
    missing: Any
    name: Callable[[int], str]
    complete: bool
    noun: str = "sample"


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
    noun: str


def coverage_of(evidence: Evidence, trace: Trace) -> CoverageMap | str:
    """Return the map of the epoch with the most repeats and gaps, or why there is none."""
    if not trace.epochs or not evidence.plain or not evidence.baseline.epochs:
        return "no run to compare with has ended" if trace.epochs else "no epoch began"
    if not evidence.baseline.has_batches:
        return "nothing was delivered"
    ledger, maps = evidence.ledger(), []
    if not ledger.cutting and not ledger.identity.reliable:
        return ledger.identity.doubt
    for number in range(min(len(trace.epochs), _EPOCHS)):
        got, due = ledger.entry(trace, number), ledger.due(number) or ledger.usual(number)
        complete = bool(got and got.closed) and due.closed and trace.completed
        if isinstance(got, Tokens) and isinstance(due, Tokens):
            maps.append((_spans_of_tokens(got, due, complete), number))
        elif isinstance(got, Samples) and isinstance(due, Samples):
            maps.append((_deliveries(got, due, complete), number))
    drawn = [_draw(found, number) for found, number in maps if len(found.repeated)]
    return max(drawn, key=lambda each: each.repeated + each.missing) if drawn else "nothing was delivered"


def _deliveries(observed: Samples, expected: Samples, complete: bool) -> _Deliveries:
    everything = concatenated(
        [expected.names, observed.names, expected.lost_by(observed)] if complete else [observed.names]
    )
    names = distinct(everything)
    # Digests have no order of their own, so they take that of the baseline.
    order = (
        np.arange(len(names)) if observed.identity.is_exact else np.argsort(np.unique(everything, return_index=True)[1])
    )
    column_of = np.argsort(order)
    readers = observed.table.by_worker().items()

    @functools.cache
    def label(column: int) -> str:
        name = names[order[column]]
        return (expected if name in expected.names else observed).label(name)

    by_reader = {str(reader): column_of[np.searchsorted(names, observed.names[rows])] for reader, rows in readers}
    counts = np.bincount(np.concatenate([np.empty(0, np.int64), *by_reader.values()]), minlength=len(names))
    due = Tally.of(expected.units).count_of(names[order]).clip(min=1)
    return _Deliveries(by_reader, counts > due, (counts < due) & complete, label, complete)


def _spans_of_tokens(got: Tokens, due: Tokens, complete: bool) -> _Deliveries:
    """The columns are the tokens that are due. Of an endless stream, each reader's part of the first pass is shown."""
    size = len(due)
    got = got if got.closed else got.first([size // len(got.sizes)] * len(got.sizes))
    alignment, k = got.aligned_with(due), got.cutting.k
    repeated, missing = np.zeros(size + 1, bool), np.zeros(size, bool)
    for span in alignment.repeats():
        repeated[alignment.places[span.start : span.end - k + 1]] = True
    # Shorter gaps are the tokens at cuts, which no run holds.
    for span in spans(alignment.unmatched, k) if complete and alignment.lost else ():
        missing[span.start : span.end] = True
    by_reader = {
        str(reader): np.flatnonzero(alignment.text_at(places))
        for reader, places in zip(got.by_reader, np.split(alignment.places, got.borders[1:-1]), strict=True)
    }
    return _Deliveries(by_reader, covered(repeated[:-1], k), missing, str, complete, "token")


def _named(found: _Deliveries, flags: Any) -> str:
    if found.noun == "token":
        return listed((f"{span.start} to {span.end - 1}" for span in spans(flags)[:_NAMED]), _NAMED)
    return listed(map(found.name, np.flatnonzero(flags)[:_NAMED].tolist()), _NAMED)


def _draw(found: _Deliveries, epoch: int) -> CoverageMap:
    size, repeated, missing = len(found.repeated), found.repeated, found.missing
    counts = np.bincount(np.concatenate([np.empty(0, np.int64), *found.by_reader.values()]), minlength=size)
    step = -(-size // _MOST_COLUMNS)
    readers = _at_most(found.by_reader, _MOST_ROWS)
    singly = len(readers) * (size // step) <= _MOST_SINGLE_CELLS

    def row(name: str, kinds: Any, count: str) -> Row:
        columns = np.maximum.reduceat(kinds, np.arange(0, size, step)).tolist()
        return Row(name, list(_cells(columns, step, size, found, singly)), count)

    rows = []
    for reader, places in readers.items():
        kinds = np.zeros(size, dtype=np.int8)
        kinds[places] = 1 + repeated[places]
        rows.append(row(reader, kinds, f"{len(places):,}"))
    total = row("all together", np.where(missing, 3, (counts > 0) * (1 + repeated)), f"{int(counts.sum()):,}")
    names = [_named(found, each) for each in (repeated, missing)]
    ends, faults = (found.name(0), found.name(size - 1)), (int(repeated.sum()), int(missing.sum()))
    return CoverageMap(
        epoch, size, step, rows, total, ends, faults[0], names[0], faults[1], names[1], found.complete, found.noun
    )


def _at_most(by_reader: dict[str, Any], rows: int) -> dict[str, Any]:
    names, step = list(by_reader), max(1, -(-len(by_reader) // rows))
    groups = [names[start : start + step] for start in range(0, len(names), step)]
    return {
        " to ".join(dict.fromkeys((group[0], group[-1]))): np.concatenate([by_reader[name] for name in group])
        for group in groups
    }


def _cells(columns: list[int], step: int, size: int, found: _Deliveries, singly: bool) -> Iterator[Cell]:
    noun, name = found.noun, found.name
    for _, group in itertools.groupby(enumerate(columns), key=lambda column: column if singly else column[1]):
        stretch = list(group)
        first, last = stretch[0][0] * step, min(size, (stretch[-1][0] + 1) * step) - 1
        if kind := _KINDS[stretch[0][1]]:
            label = ""
            if singly:
                label = f"{noun} {name(first)}" if first == last else f"{noun}s {name(first)} to {name(last)}"
            yield Cell(kind, 100 * stretch[0][0] / len(columns), 100 * len(stretch) / len(columns), label)
