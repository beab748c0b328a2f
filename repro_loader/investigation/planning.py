"""Choose the runs of a check: pairs that differ in one factor, rather than the full product.

Planning goes in steps, each from the traces so far: a scout, then rank and worker counts, then their variations.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.resources import CENSUSES
from repro_loader.checks.resume import can_resume
from repro_loader.checks.statements import Note
from repro_loader.errors import UsageError
from repro_loader.investigation.bounding import Bounds, bounds_for
from repro_loader.scenario.platform import CAN_FORK, START_METHODS, USUAL_START
from repro_loader.scenario.profiles import PROFILES, USUAL_PROCESSES, Profile
from repro_loader.scenario.scenario import BETWEEN_EPOCHS, Delays, Position, Scenario
from repro_loader.trace.events import Failure
from repro_loader.trace.trace import Trace

OTHER_HASH_SEED = 2
# DistributedSampler adds the epoch to the seed, so neighbouring seeds would overlap. Users multiply seeds, so not huge.
SEED_DISTANCE = 1009
_SCOUT_BATCHES = 2000
_FEW_BATCHES = 8  # enough for an experiment that looks at single batches
_REREAD_BATCHES = _RESUME_POINTS = 32


class Planner:
    def __init__(self, evidence: Evidence, families: Collection[str]) -> None:
        self._evidence, self._families = evidence, families
        options = self._options = evidence.options
        profile = self._profile = PROFILES[options.profile]
        self._choose_counts(profile)
        wanted = options.start or (USUAL_START, *profile.start)
        self._starts = [start for start in START_METHODS if start in wanted]
        if not self._starts:
            raise UsageError(f"start: this platform has no {' or '.join(wanted)}")
        self._base = options.scenario(start=self._starts[0])
        self.notes: list[Note] = []

    def _choose_counts(self, profile: Profile) -> None:
        options = self._options
        step = options.replicas if isinstance(options.replicas, int) else 1
        usual = [ranks * step for ranks in profile.ranks if ranks <= 2 or ranks * step <= USUAL_PROCESSES // 2]
        self._ranks = sorted(options.ranks or ([2, 4] if callable(options.replicas) else usual))
        self._workers = sorted(options.workers or profile.workers)

    def next_runs(self) -> list[Scenario]:
        """Return the scenarios of the first step that is not done."""
        for step in self._steps():
            if missing := [scenario for scenario in dict.fromkeys(step) if not self._evidence.tried(scenario)]:
                return missing
        return []

    def _steps(self) -> Iterator[list[Scenario]]:
        limit = min(self._options.max_batches or _SCOUT_BATCHES, _SCOUT_BATCHES)
        self._choose_counts(self._profile)
        for ranks, workers in self._shapes(self._ranks[0], self._workers[0]):
            scenario = self._base.but(ranks=ranks, workers=workers, epochs=1, experiment="scout", max_batches=limit)
            yield [scenario]
            scout = self._evidence.tried(scenario)
            if scout and scout.completed:
                break
            if scout is None or any(failure.phase in ("setup", "import") for failure in scout.of(Failure)):
                return
        else:
            yield list(self._device_runs([self._base.but(ranks=r, workers=w) for r, w in self._shapes(0, 0)]))
            return
        bounds = self._evidence.remember(scout, lambda: bounds_for(scout, self._options.max_batches, self._workers[-1]))
        if bounds.costly and self._options.profile == "standard" and (ranks, workers) == self._shapes(0, 0)[0]:
            self._choose_counts(PROFILES["quick"])
            self.notes = [Note("The pipeline is slow, so fewer counts ran; ranks= and workers= choose others.")]
        shapes = [self._base.but(ranks=r, workers=w, **bounds.whole._asdict()) for r, w in self._shapes(ranks, workers)]
        shapes = [shape.but(sweep=False) if bounds.indexed and shape.workers != workers else shape for shape in shapes]
        yield shapes
        if working := [trace for shape in shapes if (trace := self._evidence.find(shape))]:
            yield list(self._variations(working, bounds))

    def _shapes(self, least_ranks: int, least_workers: int) -> list[tuple[int, int]]:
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

    def _variations(self, working: list[Trace], bounds: Bounds) -> Iterator[Scenario]:
        families, thorough = self._families, self._profile.thorough
        shapes = [trace.scenario.but(**bounds.brief._asdict()) for trace in working]
        small, wide = shapes[0], self._best(shapes, 2)
        crew = max(shapes, key=lambda shape: (shape.ranks == small.ranks, shape.workers))
        with_workers = [shape for shape, trace in zip(shapes, working, strict=True) if trace.workers]
        own_pool = working[0].workers is None and working[0].built.kind != "sampler"
        if {"determinism", "coverage", "locks"} & {*families} and (with_workers or own_pool):
            for start in self._starts[1:]:  # the slowest first, so that the others can run beside them
                epochs = self._base.epochs if self._profile.every_resume_point or self._options.start else 1
                yield self._best(shapes, 1).but(start=start, epochs=epochs)
        if with_workers and self._options.start != ("fork",) and CAN_FORK:
            yield with_workers[0].but(experiment="pickle", epochs=1, max_batches=1, skim=0)
        if "determinism" in families:
            # A delayed run is a rerun too, and a check asks for a plain one if it differs.
            reruns = (small, wide) if thorough or self._options.delays == "off" else (small,)
            yield from (shape.but(attempt=1) for shape in reruns)
        if {"determinism", "locks"} & {*families}:
            yield from self._delayed(wide, crew, wide if thorough else self._best(shapes, 0))
        if thorough and not self._options.seeding and self._evidence.is_distributed(working[shapes.index(wide)]):
            for shape in (wide, *[self._best(shapes, 0)] * (bounds.indexed and bounds.whole.sweep)):
                yield working[shapes.index(shape)].scenario.but(seeding="per-rank")
        if thorough and "randomness" in families:
            yield small.but(seed=(small.seed + SEED_DISTANCE) % 2**32)
        if "state" in families:
            yield small.but(experiment="reread", epochs=1, max_batches=min(small.max_batches, _REREAD_BATCHES), skim=0)
        if "resources" in families:
            leaky = [small, *(shape for shape in with_workers[:1] if thorough and not bounds.costly)]
            yield from (shape.but(experiment="leaks", epochs=CENSUSES, skim=0) for shape in leaky)
        if "resume" in families and can_resume(working[0]):
            for shape in dict.fromkeys((small, wide)):
                yield from self._resumed(shape.but(skim=0), working[shapes.index(shape)])
        yield from self._device_runs(shapes)
        if thorough and "determinism" in families:
            yield small.but(experiment="listings")
            yield from (shape.but(hash_seed=OTHER_HASH_SEED) for shape in (small, wide))

    def _best(self, shapes: list[Scenario], workers: int) -> Scenario:
        """Return the smallest shape that has several ranks and this many workers, or the nearest to that."""
        several = {shape: len(set(self._options.groups(shape.ranks))) > 1 for shape in shapes}
        return max(shapes, key=lambda shape: (min(shape.workers, workers), several[shape]))

    def _delayed(self, wide: Scenario, crew: Scenario, ranks: Scenario) -> Iterator[Scenario]:
        chosen = self._options.delays
        for variant in range(self._profile.delay_variants):
            if chosen in ("jitter", "all"):
                yield wide.but(delays=Delays("jitter", variant))
            if chosen in ("stalls", "all"):
                yield (crew if chosen == "all" else wide).but(delays=Delays("stall-worker", variant))
                if ranks.ranks > 1:
                    yield ranks.but(delays=Delays("stall-rank", variant))

    def _device_runs(self, shapes: list[Scenario]) -> Iterator[Scenario]:
        if "devices" in self._families:
            for workers in (0, 1):
                shape = self._best(shapes, workers)
                yield shape.but(
                    experiment="devices", epochs=1, max_batches=min(shape.max_batches, _FEW_BATCHES), skim=0
                )

    def _resumed(self, shape: Scenario, unbroken: Trace) -> Iterator[Scenario]:
        steps = [min(len(each.batches) for each in passes) for passes in unbroken.epochs]
        steps = [min(count, shape.max_batches - 1) for count in steps[: 1 if unbroken.truncated else 2]]
        if not steps or not steps[0]:
            return
        middle = Position(0, max(1, steps[0] // 3))
        plans = [(middle,), (middle, Position(0, middle.batch + 1))][: 1 + (middle.batch < steps[0])]
        if not unbroken.truncated and len(steps) > 1 and len(unbroken.epochs[0][0].batches) < shape.max_batches:
            plans += [(Position(0, steps[0]),), (Position(0, BETWEEN_EPOCHS),), (Position(1, max(1, steps[1] // 2)),)]
        if self._profile.every_resume_point:
            plans += [(Position(0, batch),) for batch in range(1, min(steps[0], _RESUME_POINTS))]
        elif not self._profile.thorough:
            plans = plans[:1]
        yield from (shape.but(resume=plan) for plan in plans)
        ranks, workers = self._options.resume_ranks, self._options.resume_workers
        counts = (ranks or shape.ranks, shape.workers if workers is None else workers)
        if counts != (shape.ranks, shape.workers):
            yield shape.but(resume=(middle,), resume_on=counts)
