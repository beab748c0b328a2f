"""Shrink an example by trying the smaller setups in ascending order: ranks, workers, drawn values.

Hypothesis's own shrinker stops at a local minimum here, since fewer ranks need another size to show the same fault.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from repro_loader.fuzzing.trials import Outcome, Trials
from repro_loader.settings.scenario import Scenario

_REAL_VALUES, _VIRTUAL_VALUES = 64, 2000  # combinations of drawn values, for each rank and worker count
_EXTRAS = ("perturbations", "persistent_workers", "prefetch_factor")


def magnitude(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (int, float)):
        return (0, abs(value), value < 0)
    if isinstance(value, (list, tuple)):
        return (2, len(value), [magnitude(item) for item in value])
    return (1, len(repr(value)), repr(value))


def size(example: Scenario) -> tuple[Any, ...]:
    extras = sum(bool(getattr(example, name)) for name in _EXTRAS)
    values = [magnitude(value) for _, value in example.params]
    return (example.ranks, example.workers, values, extras, example.epochs, example.seed)


class Shrinker:
    def __init__(self, trials: Trials, found: Outcome) -> None:
        self._trials, self.best, self.name = trials, found, found.errors[0]

    def consider(self, outcome: Outcome) -> bool:
        better = self.name in outcome.errors and size(outcome.example) < size(self.best.example)
        self.best = outcome if better else self.best
        return better

    def _first_failing(self, candidates: Iterator[Scenario]) -> bool:
        waiting = [each for each in candidates if size(each) < size(self.best.example)]
        while waiting := [each for each in waiting if each not in self._trials.errors]:
            if any(map(self.consider, self._trials.attempt(waiting))):
                return True
        return False

    def shrink(
        self, ranks: Sequence[int], workers: Sequence[int], values: dict[str, list[Any]], plain: Scenario
    ) -> None:
        """`values` holds each parameter's known values, ascending. `plain` has the least seed and epochs."""
        self._simplify(plain)
        shapes = list(itertools.product(ranks, workers))
        # The cheap steps come first, in case the budget ends before the thorough one does.
        self._first_failing(self._with_shape(*shape) for shape in shapes)
        self._lower_each(values)
        limit = _VIRTUAL_VALUES if self._trials.is_virtual else _REAL_VALUES
        combinations = list(itertools.islice(_ascending(values), limit))
        for shape in shapes:
            if self._first_failing(self._with_shape(*shape).but(params=params) for params in combinations):
                break
        self._lower_each(values)
        self._simplify(plain)

    def _with_shape(self, ranks: int, workers: int) -> Scenario:
        without_workers = {} if workers else {"persistent_workers": False, "prefetch_factor": None}
        return self.best.example.but(ranks=ranks, workers=workers, **without_workers)

    def _simplify(self, plain: Scenario) -> None:
        for name in (*_EXTRAS, "epochs", "seed"):
            self._first_failing(iter([self.best.example.but(**{name: getattr(plain, name)})]))

    def _lower_each(self, values: dict[str, list[Any]]) -> None:
        for name, known in values.items():
            params = dict(self.best.example.params)
            self._first_failing(self.best.example.but(params=tuple({**params, name: each}.items())) for each in known)


def _ascending(values: dict[str, list[Any]]) -> Iterator[tuple[tuple[str, Any], ...]]:
    """Yield combinations of values, those whose largest member is smallest first."""
    for depth in range(max(map(len, values.values()), default=1)):
        for places in itertools.product(*(range(min(depth + 1, len(known))) for known in values.values())):
            if max(places, default=0) == depth:
                yield tuple((name, known[place]) for (name, known), place in zip(values.items(), places, strict=True))
