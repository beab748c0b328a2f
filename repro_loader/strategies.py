"""Hypothesis strategies for scenarios and for awkward sizes. Each shrinks toward the simplest setup.

@given(strategies.scenarios(), strategies.awkward_sizes())
def test_loader(repro, scenario, length):
    repro.check(lambda env: build(env, length), scenario=scenario)
"""

from __future__ import annotations

from hypothesis import strategies as st

from repro_loader.settings.perturbations import BETWEEN_EPOCHS, Delays, Habit, HabitKind, Position, Resume
from repro_loader.settings.platform import START_METHODS, USUAL_START
from repro_loader.settings.scenario import Scenario

__all__ = ["awkward_sizes", "delay_plans", "habits", "resume_points", "scenarios", "start_methods"]


def awkward_sizes(min_value: int = 0, max_value: int = 200) -> st.SearchStrategy[int]:
    """Sizes that favour the very small, and those at or next to a multiple of a usual batch size or process count."""
    anywhere = st.integers(min_value, max_value)
    small = st.integers(min_value, min(max_value, min_value + 8))
    near = st.builds(
        lambda size, step, off: size - size % step + off,
        anywhere,
        st.sampled_from((2, 3, 4, 8, 12)),
        st.integers(-1, 1),
    )
    return st.one_of(anywhere, small, near.map(lambda size: max(min_value, min(max_value, size))))


def start_methods() -> st.SearchStrategy[str]:
    """Those that this platform has. Each spawned worker takes seconds to import torch."""
    return st.sampled_from(START_METHODS)


def delay_plans() -> st.SearchStrategy[Delays | None]:
    """No delays, seeded jitter, or one worker or rank held back."""
    return st.none() | st.builds(Delays, st.sampled_from(("jitter", "stall-worker", "stall-rank")), st.integers(0, 7))


def habits() -> st.SearchStrategy[HabitKind | None]:
    """What training loops do: nothing special, leave the first epoch early, or call a stray `next()` before it."""
    return st.sampled_from((None, "break", "stray-next"))


def resume_points() -> st.SearchStrategy[tuple[Position, ...]]:
    """No save, or one. A point beyond an epoch's end counts as its last batch."""
    batches = st.integers(1, 8) | st.just(BETWEEN_EPOCHS)
    return st.just(()) | st.tuples(st.builds(Position, st.just(0), batches))


_DELAY_PLANS, _HABITS, _RESUME_POINTS = delay_plans(), habits(), resume_points()


def scenarios(
    *,
    ranks: st.SearchStrategy[int] = st.integers(1, 4),
    workers: st.SearchStrategy[int] = st.integers(0, 3),
    start: st.SearchStrategy[str] = st.just(USUAL_START),
    seed: st.SearchStrategy[int] = st.integers(0, 9999),
    epochs: st.SearchStrategy[int] = st.integers(2, 3),
    delays: st.SearchStrategy[Delays | None] = _DELAY_PLANS,
    habit: st.SearchStrategy[HabitKind | None] = _HABITS,
    resume: st.SearchStrategy[tuple[Position, ...]] = _RESUME_POINTS,
    persistent_workers: st.SearchStrategy[bool] = st.booleans(),
    prefetch_factor: st.SearchStrategy[int | None] = st.none() | st.integers(1, 4),
) -> st.SearchStrategy[Scenario]:
    """Scenarios for `check(target, scenario=...)` and `record`. Replace any part with a strategy of your own."""
    plain = st.builds(Scenario, ranks=ranks, workers=workers, start=start, seed=seed, epochs=epochs)
    # One at a time, so that a difference in the output has one cause.
    disturbance = st.one_of(
        delays,
        habit.map(lambda kind: Habit(kind) if kind else None),
        resume.map(lambda points: Resume(tuple(Position(*point) for point in points)) if points else None),
    )
    for_workers = st.fixed_dictionaries({"persistent_workers": persistent_workers, "prefetch_factor": prefetch_factor})
    return st.builds(
        lambda base, extra, options: base.but(**(options if base.workers else {})).plus(extra),
        plain,
        disturbance,
        for_workers,
    )
