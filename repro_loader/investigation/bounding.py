"""Choose, from the scout's trace, how much of each epoch the other runs read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from repro_loader.scenario.profiles import DETAILED_SAMPLES
from repro_loader.trace.events import Batch, Fetch, Loader
from repro_loader.trace.trace import Trace

_SHORT_EPOCH = 256  # batches; up to here, every run reads whole epochs
_PREFIXES = (32, 16, 8, 4, 2)  # batches
_PREFIX_SAMPLES = 1024
_PREFIX_SECONDS = 0.5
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
    indexed: bool = False  # a sampler decides the coverage, so one worker count is enough to sweep
    costly: bool = False


def bounds_for(scout: Trace, chosen: int | None, most_workers: int) -> Bounds:
    """`chosen` is the user's `max_batches`."""
    batches = scout.epochs[0][0].batches if scout.epochs else []
    sizes = [len(fetch.samples) for fetch in scout.of(Fetch)] or [len(batch.ids or "1") for batch in batches]
    batch_size = max(1, sum(sizes) // max(1, len(sizes)))
    indexed = scout.built.kind in ("loader", "dataset", "sampler") and not any(each.stream for each in scout.of(Loader))
    steps = min(chosen, len(batches)) if chosen and not scout.truncated else chosen or len(batches)
    if steps * batch_size <= DETAILED_SAMPLES and chosen:
        return Bounds(Extent(chosen, sweep=scout.truncated), Extent(chosen), indexed)
    # Workers that do not shard multiply the batches, and that must be seen whole.
    multiplied = (len(scout.of(Batch)) + 2) * (most_workers + 1)
    if steps * batch_size <= DETAILED_SAMPLES and not scout.truncated:
        return Bounds(Extent(multiplied), Extent(multiplied if steps <= _SHORT_EPOCH else 2 * _PREFIXES[0]))
    seconds_each = (batches[-1].time - batches[0].time) / 1e9 / max(1, len(batches) - 1) if batches else 0
    fitting = (n for n in _PREFIXES if n * seconds_each < _PREFIX_SECONDS and n * batch_size <= _PREFIX_SAMPLES)
    prefix = next(fitting, _PREFIXES[-1])
    if chosen:
        return Bounds(Extent(min(prefix, chosen), chosen, sweep=True), Extent(min(prefix, chosen), chosen), indexed)
    if not scout.truncated:
        return Bounds(Extent(prefix, multiplied, sweep=True), Extent(prefix), indexed)
    if one_pass := _batches_until_it_repeats(scout, batch_size):  # read well into its second pass
        return Bounds(Extent(max(prefix, min(2 * one_pass + 2, 2 * _SHORT_EPOCH))), Extent(prefix))
    building = scout.seconds - seconds_each * (len(batches) + 1)
    costly = building + 2 * prefix * seconds_each > _COSTLY_SECONDS
    return Bounds(Extent(prefix, sweep=True), Extent(prefix), indexed, costly)


def _batches_until_it_repeats(scout: Trace, batch_size: int) -> int | None:
    names = [name for batch in scout.of(Batch) for name in batch.ids or ()]
    samples = [sample for fetch in scout.of(Fetch) for sample in fetch.samples]
    names = names or [str(sample.fields if sample.position is None else sample.position) for sample in samples]
    distinct = len(set(names))
    return distinct // (batch_size * scout.scenario.ranks) + 1 if names and 2 * distinct <= len(names) else None
