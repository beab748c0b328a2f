"""Choose, from the scout's trace, how much of each epoch the other runs read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from repro_loader.samples.alignment import first_pass, run_length_for
from repro_loader.samples.diff import distinct
from repro_loader.samples.readings import Reading
from repro_loader.samples.table import Table
from repro_loader.scenario.profiles import DETAILED_SAMPLES
from repro_loader.trace.events import Built, EpochStart, Imports, JoinedGroup
from repro_loader.trace.passes import View
from repro_loader.trace.trace import Trace

_SHORT_EPOCH = 256  # batches; up to here, every run reads whole epochs
_PREFIXES = (32, 16, 8, 4, 2)  # batches
_PREFIX_SAMPLES = 1024
_PREFIX_SECONDS = 0.5
_TEXT_SECONDS = 0.5
_SLOW_BUILD_SECONDS = 0.5
_COSTLY_SECONDS = 1.5  # for building the pipeline and reading the prefix twice


class Extent(NamedTuple):
    """Fields of `Scenario`."""

    max_batches: int
    skim: int = 0
    sweep: bool = False


@dataclass
class Bounds:
    whole: Extent  # for the runs that judge coverage
    brief: Extent  # for those that are only compared
    costly: bool = False
    seconds: float = 0  # that one run takes on one rank


def bounds_for(scout: Trace, chosen: int | None, most_workers: int) -> Bounds:
    """`chosen` is the user's `max_batches`."""
    bounds, building = _extents(scout, chosen, most_workers), _seconds_building(scout)
    read = scout.epochs[0][0].read if scout.epochs else 0
    reading = 2 * min(read, max(bounds.whole[:2])) * _seconds_each(scout)
    bounds.costly = bounds.costly or (building >= _SLOW_BUILD_SECONDS and scout.built.kind != "script")
    bounds.seconds = building + reading
    return bounds


def _seconds_building(scout: Trace) -> float:
    """Imports do not count, since later runs inherit them."""
    started, began = scout.of(Built if scout.built.kind == "script" else JoinedGroup), scout.of(EpochStart)
    seconds = (began[0].time - started[0].time) / 1e9 if started and began else 0
    return max(0, seconds - sum(imports.seconds for imports in scout.of(Imports)))


def _seconds_each(scout: Trace) -> float:
    batches = scout.epochs[0][0].batches if scout.epochs else []
    return (batches[-1].time - batches[0].time) / 1e9 / max(1, len(batches) - 1) if batches else 0


def _extents(scout: Trace, chosen: int | None, most_workers: int) -> Bounds:
    if not scout.epochs:
        return Bounds(Extent(chosen or _SHORT_EPOCH), Extent(chosen or _SHORT_EPOCH))
    tables = (Table.of(scout, 0, view) for view in (View.FETCHED, View.KEYS, View.ROWS))
    table = next(filter(len, tables), Table.of(scout, 0, View.BATCHES))
    batches, read = scout.epochs[0][0].batches, sum(each.read for each in scout.passes)
    batch_size = max(1, len(table) // max(1, read))
    steps = min(chosen, len(batches)) if chosen and not scout.truncated else chosen or len(batches)
    if steps * batch_size <= DETAILED_SAMPLES and chosen:
        return Bounds(Extent(chosen, sweep=scout.truncated), Extent(chosen))
    # Workers that do not shard multiply the batches, and that must be seen whole.
    multiplied = (read + 2) * (most_workers + 1)
    if steps * batch_size <= DETAILED_SAMPLES and not scout.truncated:
        return Bounds(Extent(multiplied), Extent(multiplied if steps <= _SHORT_EPOCH else 2 * _PREFIXES[0]))
    seconds_each = _seconds_each(scout)
    fitting = (n for n in _PREFIXES if n * seconds_each < _PREFIX_SECONDS and n * batch_size <= _PREFIX_SAMPLES)
    prefix = next(fitting, _PREFIXES[-1])
    if chosen:
        return Bounds(Extent(min(prefix, chosen), chosen, sweep=True), Extent(min(prefix, chosen), chosen))
    if not scout.truncated:
        return Bounds(Extent(prefix, multiplied), Extent(prefix))
    if (scout.epochs[0][0].declared or 0) <= len(batches):
        text = Reading.of(scout, 0)
        if one_pass := (text and _batches_until_the_text_repeats(text)) or _batches_until_it_repeats(table):
            return Bounds(Extent(prefix, 2 * one_pass + 2), Extent(prefix))  # It is read well into its second pass.
        if text:  # Readers that share a little text show that only in a lot of it.
            affordable = int(_TEXT_SECONDS / seconds_each) if seconds_each else 0
            return Bounds(Extent(prefix, min(len(batches), affordable)), Extent(prefix))
    building = scout.seconds - seconds_each * (len(batches) + 1)
    return Bounds(Extent(prefix, sweep=True), Extent(prefix), building + 2 * prefix * seconds_each > _COSTLY_SECONDS)


def _batches_until_the_text_repeats(reading: Reading) -> int:
    text = next(iter(reading.by_reader.values()))
    length = first_pass(text, run_length_for(text, reading.width))
    return -(-(text.row_at(length) + 1) // reading.batch) if length else 0


def _batches_until_it_repeats(table: Table) -> int:
    """Of the columns whose values have come again, the one with the most values is likeliest to name the samples."""
    counts = (len(distinct(column)) for column in (*table.rows.columns.values(), table.rows.contents()))
    samples = max((count for count in counts if 2 * count <= len(table)), default=0)
    return -(-samples // (table.batch * len(table.passes)))
