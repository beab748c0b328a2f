"""The search: saved failures first, then examples from Hypothesis, then shrinking."""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from repro_loader import strategies
from repro_loader.checks.outcomes import Note, Statement, Violated
from repro_loader.errors import UsageError
from repro_loader.fuzzing.shrinking import Shrinker, magnitude, size
from repro_loader.fuzzing.trials import Outcome, OutOfBudget, Trials
from repro_loader.history.events import Fetch
from repro_loader.settings.platform import USUAL_START
from repro_loader.settings.scenario import SEED_DISTANCE, Scenario

_VIRTUAL_BATCH = 200
_VALUE_SAMPLES = 600


def _explore(
    strategy: st.SearchStrategy[Any], count: int, seed: int, visit: Callable[[Any], None], *phases: Phase
) -> None:
    quiet = settings(
        max_examples=count,
        deadline=None,
        database=None,
        derandomize=False,
        phases=(Phase.generate, *phases),
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )

    def test(value: Any) -> None:
        visit(value)

    with suppress(Unsatisfiable):
        hypothesis.seed(seed)(quiet(hypothesis.given(strategy)(test)))()


def _as_params(values: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    for name, value in values.items():
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            hint = "draw a number or a name, and build the object in the factory"
            raise UsageError(f"{name}: a replay token cannot hold {value!r}; {hint}") from None
    return tuple(values.items())


def values_of(drawn: dict[str, st.SearchStrategy[Any]]) -> st.SearchStrategy[tuple[tuple[str, Any], ...]]:
    return st.tuples(*drawn.values()).map(lambda values: _as_params(dict(zip(drawn, values, strict=True))))


def draw(strategy: st.SearchStrategy[Any], count: int, seed: int = 0) -> list[Any]:
    found: list[Any] = []
    _explore(strategy, count, seed, found.append)
    return found


def _known_values(strategy: st.SearchStrategy[Any]) -> list[Any]:
    """Only the strategy knows which values are valid, so ask it for many."""
    return sorted({repr(value): value for value in draw(strategy, _VALUE_SAMPLES)}.values(), key=magnitude)


class Search:
    def __init__(self, trials: Trials, drawn: dict[str, st.SearchStrategy[Any]], plain: Scenario, uses_workers: bool):
        self._trials, self._drawn, self._plain = trials, drawn, plain
        options = trials.options
        step = options.replicas if isinstance(options.replicas, int) else 2
        most = 16 if trials.is_virtual else max(4, 2 * step)
        self._ranks = sorted(options.virtual_ranks or options.ranks or range(step, most + 1, step))
        self._workers = sorted(options.workers or range(4)) if uses_workers else [plain.workers]
        self.shrinker: Shrinker | None = None
        self.statements: dict[str, Statement] = {}  # the different ones, from the examples that passed
        self.complete = False  # whether shrinking ended within the budget
        self._orders: set[int] = set()

    def _examples(self) -> st.SearchStrategy[Scenario]:
        options = self._trials.options
        kinds = {"off": (), "jitter": ("jitter",), "stalls": ("stall-worker", "stall-rank")}.get(options.delays)
        delays = strategies.delay_plans().map(
            lambda plan: plan if plan and (kinds is None or plan.kind in kinds) else None
        )
        parts: dict[str, Any] = {"delays": delays, "start": st.sampled_from(options.start or (USUAL_START,))}
        if self._trials.is_virtual:
            parts |= {"delays": st.none(), "habit": st.none(), "resume": st.just(())}
        scenarios = strategies.scenarios(
            ranks=st.sampled_from(self._ranks),
            workers=st.sampled_from(self._workers),
            seed=st.integers(0, 3).map(lambda step: (options.seed + SEED_DISTANCE * step) % 2**32),
            epochs=st.just(self._plain.epochs),
            **parts,
        )
        fixed = {name: getattr(self._plain, name) for name in ("seeding", "extent", "fuzzing", "spares_dataset")}
        return st.builds(lambda scenario, drawn: scenario.but(**fixed, params=drawn), scenarios, values_of(self._drawn))

    def _note(self, outcome: Outcome) -> None:
        if self.shrinker:
            self.shrinker.consider(outcome)
        elif outcome.errors:
            self.shrinker = Shrinker(self._trials, outcome)
        else:
            for each in (each for each in outcome.statements if not isinstance(each, Note)):
                self.statements.setdefault(
                    f"{each.name} {each.circumstance}" if isinstance(each, Violated) else repr(each), each
                )

    def run(self, saved: list[Scenario], count: int) -> None:
        """Look at up to `count` new examples, and shrink the first that fails."""
        with suppress(OutOfBudget):
            for example in saved:
                self._note(self._trials.attempt([example])[0])
            if self._trials.is_virtual:
                self._search_virtually(count)
            if not self.shrinker and not self._trials.is_virtual:
                self._search(count)
            if self.shrinker:
                values = {name: _known_values(strategy) for name, strategy in self._drawn.items()}
                self.shrinker.shrink(self._ranks, self._workers, values, self._plain)
                self.complete = True

    def _search_virtually(self, count: int) -> None:
        """Examples are drawn ahead and tried in batches, since a process for each would cost more than the example."""
        examples = self._examples()
        while not self.shrinker and self._trials.is_virtual and self._trials.tried < count:
            batch = draw(examples, _VIRTUAL_BATCH, self._trials.options.seed + self._trials.tried)
            new = [example for example in dict.fromkeys(batch) if example not in self._trials.errors]
            if not new:
                return
            for outcome in self._trials.attempt(sorted(new[: count - self._trials.tried], key=size)):
                self._note(outcome)

    def _search(self, count: int) -> None:
        def visit(example: Scenario) -> None:
            if example not in self._trials.errors:
                self._note(outcome := self._trials.attempt([example])[0])
                self._steer(outcome)
            if self.shrinker:
                raise _Found

        with suppress(_Found):
            _explore(self._examples(), count, self._trials.options.seed, visit, Phase.target)

    def _steer(self, outcome: Outcome) -> None:
        trace = next((trace for trace in outcome.traces if trace.scenario == outcome.example), None)
        if trace and trace.epochs and not outcome.errors:
            order = hash(tuple((fetch.rank, fetch.worker) for fetch in trace.of(Fetch)))
            hypothesis.target(float(order not in self._orders), label="new interleaving")
            self._orders.add(order)
            sizes = [len(fetch.samples) for each in trace.epochs[0] for fetch in each.fetches] or [1]
            hypothesis.target(1 - min(sizes) / max(1, *sizes), label="uneven tail")


class _Found(BaseException):
    """It is no `Exception`, so that Hypothesis lets it through and leaves the shrinking to us."""
