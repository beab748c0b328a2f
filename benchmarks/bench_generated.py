"""Generated pipelines through real processes, each verdict against its oracle: ``[COUNT [SEED]]``."""

from __future__ import annotations

import sys
from collections import Counter
from functools import partial

import hypothesis

from repro_loader.search.checking import investigate
from repro_loader.settings.options import Options

from .generated import oracle
from .generated.pipelines import build
from .generated.recipes import Recipe, recipes


def drawn(count: int, seed: int) -> list[Recipe]:
    found: dict[Recipe, None] = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=2 * count, database=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(recipes())
    def collect(recipe: Recipe) -> None:
        found[recipe] = None

    collect()
    return list(found)[-count:]  # The first ones are the simplest.


def graded(recipe: Recipe) -> dict[str, str]:
    # Workers matter to the order only where each reads its own stream.
    workers = (0,) if recipe.source == "indexed" else (0, 2)
    options = Options.parse({"ranks": (1, 2), "workers": workers, "start": "fork", "profile": "quick", "epochs": 1})
    report = investigate(partial(build, recipe), options, ["coverage", "resume"])
    results = {each.name: each for each in report.checks}
    return oracle.grades(
        recipe,
        {(each.ranks, each.workers) for each in (trace.scenario for trace in report.traces)},
        {name: result.status for name, result in results.items()},
        {name: result.part for name, result in results.items()},
    )


def main(count: int = 1000, seed: int = 0) -> int:
    tally: Counter[str] = Counter()
    for number, recipe in enumerate(drawn(count, seed), 1):
        grades = graded(recipe)
        tally.update(grades.values())
        if any(grade in oracle.WRONG for grade in grades.values()):
            print(f"{recipe}: {grades}", flush=True)
        if number % 50 == 0 or number == count:
            print(f"the checks of {number} pipelines: {dict(tally.most_common())}", flush=True)
    return int(any(tally[grade] for grade in oracle.WRONG))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
