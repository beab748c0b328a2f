"""Try many variations in one run. If it changes nothing and shows nothing, none of them needs a run of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repro_loader.checks.compare import batch_difference
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.shapes import Shapes
from repro_loader.history.events import LockWait, SectionVisit
from repro_loader.history.trace import Trace
from repro_loader.settings.perturbations import (
    CountResources,
    Delays,
    FollowSamples,
    GiveDevices,
    HashSeed,
    Join,
    MixHashSeeds,
    ReadTwice,
    Rerun,
    ReverseListings,
    TryPickling,
)
from repro_loader.settings.scenario import Extent, Scenario

_IN_THE_SMALLEST_RUN = (FollowSamples, ReadTwice, CountResources, ReverseListings)
_IN_A_WIDE_RUN = (GiveDevices, TryPickling)


@dataclass
class Group:
    scenario: Scenario
    members: list[Scenario]
    base: Scenario | None  # whose batches it must give; with none, it is itself judged as a plain run

    def changed_nothing(self, trace: Trace | None, evidence: Evidence) -> bool:
        if trace is None or not trace.completed:
            return False
        if self.base is None:
            return True
        base = evidence.find(self.base)
        return base is not None and bool(base.epochs) == bool(trace.epochs) and not batch_difference(base, trace)


def groups_of(variations: Sequence[Scenario], shapes: Shapes) -> Iterator[Group]:
    small = [each for each in variations if _fits_the_smallest_run(each, shapes)]
    wide = [each for each in variations if each not in small and _fits_a_wide_run(each, shapes)]
    if len(wide) > 1:
        scenario = _joining(shapes.brief(shapes.wide), wide).without(Rerun)
        scenario = scenario.without(HashSeed) if scenario.has(MixHashSeeds) else scenario
        yield Group(scenario.plus(Delays("all") if scenario.has(Delays) else None), wide, shapes.wide.scenario)
    if len(small) > 1:
        extent = Extent(*map(max, zip(*(each.extent for each in small), strict=True)))
        furthest = shapes.brief(shapes.small, epochs=max(each.epochs for each in small), extent=extent)
        yield Group(_joining(furthest, small), small, shapes.small.scenario)
    for plain in (each for each in shapes.on_nodes() if each in variations):
        alike = [each for each in variations if (each.ranks, each.nodes) == (plain.ranks, plain.nodes)]
        if on_devices := [each for each in alike if each.has(GiveDevices)]:
            yield Group(plain.plus(Join(is_judged_as_plain=True), GiveDevices()), [plain, *on_devices], base=None)


def _joining(scenario: Scenario, members: Sequence[Scenario]) -> Scenario:
    return scenario.plus(Join(), *(each for member in members for each in member.perturbations))


def _is_a_rerun_of(trace: Trace, variation: Scenario) -> bool:
    counts = (trace.scenario.ranks, trace.scenario.workers)
    return (variation.ranks, variation.workers) == counts and variation.has(Rerun, HashSeed)


def _fits_the_smallest_run(variation: Scenario, shapes: Shapes) -> bool:
    if _is_a_rerun_of(shapes.small, variation):  # The group has more epochs, so a long rerun is cheaper by itself.
        return variation.extent.last_batch <= shapes.brief_extent.last_batch or shapes.costly
    return variation.has(*_IN_THE_SMALLEST_RUN) and variation.workers == shapes.small.scenario.workers


def _fits_a_wide_run(variation: Scenario, shapes: Shapes) -> bool:
    if variation.nodes != shapes.wide.scenario.nodes:
        return False
    if variation.has(Delays):  # Processes that hold each other back never meet in a section, so there each runs alone.
        takes_locks = any(trace.of(SectionVisit) or trace.of(LockWait) for trace in shapes.working)
        return shapes.options.delays == "all" and not takes_locks
    if variation.has(MixHashSeeds):
        return shapes.wide.scenario.ranks > 1
    is_rerun = shapes.wide is not shapes.small and _is_a_rerun_of(shapes.wide, variation)
    return is_rerun or variation.has(*_IN_A_WIDE_RUN)
