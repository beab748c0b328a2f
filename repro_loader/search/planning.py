"""Choose the runs: pairs that differ in one factor rather than the full product, and the most telling ones first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from repro_loader.checks.check import Check
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Note
from repro_loader.checks.resume.states import can_resume
from repro_loader.checks.shapes import Shapes
from repro_loader.checks.simulation import fails_alike
from repro_loader.errors import UsageError
from repro_loader.history.events import Devices, Failure
from repro_loader.history.trace import Trace
from repro_loader.launch.host.forecast import Forecast, work_of
from repro_loader.search.extents import Extents, extents_for
from repro_loader.search.gathering import Step
from repro_loader.search.grouping import Group, groups_of
from repro_loader.settings.perturbations import Delays, Habit, MixHashSeeds, Rerun, Resume, ResumeOn, Scout
from repro_loader.settings.platform import START_METHODS, USUAL_START
from repro_loader.settings.profiles import PROFILES, USUAL_PROCESSES, Profile
from repro_loader.settings.scenario import Scenario

SCOUT_BATCHES = 2000

Counts = tuple[int, int]  # of ranks and of workers

# For a costly pipeline: three of each alone, since sizes tend to be even, and then two of both.
_FEW_COUNTS = [(1, 0), (1, 3), (2, 2), (3, 0)]


class Matrix:
    """A plan: a scout, the rank and worker counts, and each check's variations."""

    def __init__(self, evidence: Evidence, checks: Sequence[Check], base: Scenario | None = None) -> None:
        """`base` holds what a survey has found out about a script."""
        self._base = base
        self.evidence, self._checks, self._options = evidence, checks, evidence.options
        self._profile = PROFILES[self._options.profile]
        self._choose_counts(self._profile)
        wanted = self._options.start or (USUAL_START, *self._profile.start)
        self._starts = [start for start in START_METHODS if start in wanted]
        if not self._starts:
            raise UsageError(f"start: this platform has no {' or '.join(wanted)}")
        self.notes: list[Note] = []
        self.forecast: Forecast | None = None

    def _choose_counts(self, profile: Profile) -> None:
        options, step = self._options, self._options.fewest_ranks
        usual = [ranks * step for ranks in profile.ranks if ranks <= 2 or ranks * step <= USUAL_PROCESSES // 2]
        if callable(options.replicas):
            usual = [2, 4]
        if (nodes := options.nodes or 1) > 1:
            usual = [usual[0], nodes * step, 2 * nodes * step]
        self._ranks = sorted(set(options.ranks or usual))
        self._workers = sorted(options.workers or profile.workers)

    @property
    def smallest(self) -> list[Scenario]:
        """The counts at which a scout is tried, in that order."""
        base = self._options.scenario(start=self._starts[0])
        return [base.but(ranks=ranks, workers=workers) for ranks, workers in self._counts(0, 0)]

    def __iter__(self) -> Iterator[Step]:
        base = self._base or self._options.scenario(start=self._starts[0])
        limit = min(base.extent.max_batches, SCOUT_BATCHES)
        for ranks, workers in self._counts(0, 0):
            scenario = base.but(ranks=ranks, workers=workers, epochs=1, max_batches=limit).plus(Scout())
            yield [scenario]
            scout = self.evidence.tried(scenario)
            if scout and not self._base and not base.simulate and _may_lack_devices(scout):
                yield [scenario.but(simulate=True)]
                if (twin := self.evidence.tried(scenario.but(simulate=True))) and not fails_alike(scout, twin):
                    base, scout = base.but(simulate=True), twin
            if scout and scout.completed:
                yield from self._after_the_scout(scout, base)
                return
            if scout is None or any(failure.phase in ("setup", "import") for failure in scout.of(Failure)):
                return

    def _after_the_scout(self, scout: Trace, base: Scenario) -> Iterator[Step]:
        extents = extents_for(scout, self._options.max_batches, self._workers[-1])
        counts = self._affordable_counts(scout, extents)
        shapes = []
        for ranks, workers in counts:
            # A sampler gives the same indices to any number of workers, so they are listed for the fewest.
            lists = extents.whole.sweep and workers == min(each for others, each in counts if others == ranks)
            shapes.append(base.but(ranks=ranks, workers=workers, extent=extents.whole, sweep=lists))
        if self.forecast:
            self.forecast.expect(self._expected_work(scout, shapes), extents.seconds)
        if self._options.budget:
            yield from self._most_telling(shapes, extents)
        yield shapes
        if failure := failure_after_our_set_epoch(self.evidence.tried(shapes[0])):
            yield (spared := [each.but(spares_dataset=True) for each in shapes])[:1]
            is_our_doing = bool(self.evidence.find(spared[0]))
            for each in shapes if is_our_doing else spared:
                self.evidence.withdraw(each)
            if is_our_doing:
                self.notes.append(note_of_sparing(failure))
                yield (shapes := spared)
        yield self._variations(shapes, extents)

    def _most_telling(self, shapes: list[Scenario], extents: Extents) -> Iterator[Step]:
        """Most faults show in the smallest run, in one with both ranks and workers, or in a variation of those two."""
        wide = max(shapes, key=lambda each: (min(each.workers, 2), each.ranks > shapes[0].ranks))
        yield (ends := [shapes[0], wide])
        if all(map(self.evidence.find, ends)):
            variations = self._variations(ends, extents)
            alone = [each for each in variations if isinstance(each, Scenario)]
            groups = [each for each in variations if isinstance(each, Group) and each.base]
            resumes = sorted((each for each in alone if each.has(Resume)), key=lambda each: -each.processes)
            yield resumes[:1] + [each for each in alone if each.has(Rerun)][:1]
            yield from ([group] for group in sorted(groups, key=lambda group: group.scenario.processes))
            yield from ([each] for each in resumes[1:])

    def _affordable_counts(self, scout: Trace, extents: Extents) -> list[Counts]:
        least, options = (scout.scenario.ranks, scout.scenario.workers), self._options
        if not extents.costly or options.profile != "standard" or least != self._counts(0, 0)[0]:
            return self._counts(*least)
        self.notes = [Note("The pipeline is slow, so fewer counts ran; ranks= and workers= choose others.")]
        if not (options.ranks or options.workers or options.nodes) and options.replicas == 1:
            return _FEW_COUNTS
        self._choose_counts(PROFILES["quick"])
        return self._counts(*least)

    def _expected_work(self, scout: Trace, shapes: list[Scenario]) -> float:
        """The variations take about as long as the plain runs, and resumes half as long."""
        return (2 + can_resume(scout) / 2) * sum(map(work_of, shapes))

    def _variations(self, shapes: list[Scenario], extents: Extents) -> Step:
        if not (working := [trace for shape in shapes if (trace := self.evidence.find(shape))]):
            return []
        known = Shapes(self.evidence, working, self._starts, extents.brief, extents.costly)
        planners: dict[Scenario, set[str]] = {}
        for check in self._checks:
            for scenario in check.plan(known):
                planners.setdefault(scenario, set()).add(check.family)
        self.evidence.planners |= planners
        groups = list(groups_of(list(planners), known)) if self._profile.joins_variations else []
        alone = [each for each in planners if not any(each in group.members for group in groups)]
        # Spawned runs are the slowest, so the others go beside them. Those that need the second server go last.
        alone.sort(key=lambda each: (each.start == self._starts[0], each.hash_seed, each.has(MixHashSeeds)))
        return [*alone, *groups]

    def _counts(self, least_ranks: int, least_workers: int) -> list[Counts]:
        """Vary each count alone, then both."""
        ranks = [count for count in self._ranks if count >= least_ranks]
        workers = [count for count in self._workers if count >= least_workers]
        shapes = {(ranks[0], count) for count in workers} | {(count, workers[0]) for count in ranks}
        for count in ranks[1:]:
            chosen = self._options.ranks and self._options.workers
            fitting = [each for each in workers if chosen or count * (1 + each) <= USUAL_PROCESSES] or workers[:1]
            modest = [each for each in fitting if each][:2] if count == ranks[1] else []
            shapes |= {(count, each) for each in modest}
            if not modest or count == ranks[-1]:
                shapes.add((count, fitting[-1]))
        return sorted(shapes)


def failure_after_our_set_epoch(trace: Trace | None) -> Failure | None:
    """A scout has got through one epoch. A user who never calls a library's `set_epoch` may get through all."""
    failures = trace.of(Failure) if trace and trace.built.has_set_epoch else []
    return next((each for each in failures if each.raised_at and not each.site), None)


def note_of_sparing(failure: Failure) -> Note:
    return Note(f"The dataset's set_epoch was not called, since it then fails: {failure.error}")


def _may_lack_devices(trace: Trace) -> bool:
    return not trace.of(Devices) and any(failure.kind in ("", "refusal") for failure in trace.of(Failure))


def around(scenario: Scenario, evidence: Evidence) -> Iterator[list[Scenario]]:
    """Plan one scenario, beside the same without its disturbance and the smallest one."""
    options, plain = evidence.options, scenario.without(Delays, Habit, Resume, ResumeOn)
    fewest = min(options.ranks or [scenario.ranks if callable(options.replicas) else options.fewest_ranks])
    smallest = plain.but(ranks=min(fewest, scenario.ranks), workers=min(*(options.workers or [0]), scenario.workers))
    smallest = smallest.but(start=USUAL_START, persistent_workers=False, prefetch_factor=None)
    yield [smallest, plain.but(start=USUAL_START), plain]
    unbroken = evidence.find(plain)
    if unbroken and not scenario.has(Resume):
        yield [scenario]
    elif unbroken and can_resume(unbroken) and not unbroken.truncated:
        steps = min((each.read for each in unbroken.passes), default=0)
        points = tuple(point._replace(batch=min(point.batch, steps)) for point in scenario.resume_points)
        yield [scenario.plus(Resume(points))] if steps else []
