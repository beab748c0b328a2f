"""The scenarios that `repro_scenario` runs a test under."""

from __future__ import annotations

import itertools

import pytest

from repro_loader.errors import UsageError
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import START_METHODS
from repro_loader.scenario.profiles import PROFILES, USUAL_PROCESSES
from repro_loader.scenario.scenario import Scenario

from .marker import choices_for


def scenarios(options: Options) -> list[Scenario]:
    """Return the product of what the user chose, with a profile's slow or large corners left out."""
    profile = PROFILES[options.profile]
    group = options.replicas if isinstance(options.replicas, int) else 1
    base = options.scenario()
    counts = itertools.product(
        options.ranks or [ranks * group for ranks in profile.ranks], options.workers or profile.workers
    )
    shapes = [base.but(ranks=ranks, workers=workers) for ranks, workers in counts]
    if not (options.ranks and options.workers):
        shapes = [shape for shape in shapes if shape.processes <= USUAL_PROCESSES] or shapes[:1]
    if options.start:
        return [shape.but(start=start) for shape in shapes for start in options.start]
    # Each spawned worker imports torch, so one small shape stands for the other start methods.
    small = max(shapes, key=lambda shape: (shape.workers > 0, shape.ranks > 1, -shape.processes))
    return shapes + [small.but(start=start) for start in profile.start if start != base.start and small.workers]


def parametrize(metafunc: pytest.Metafunc) -> None:
    try:
        options = Options.parse(choices_for(metafunc.config, metafunc.definition).options)
    except UsageError as error:
        raise pytest.fail.Exception(f"repro_scenario: {error}", pytrace=False) from None
    cases = [
        pytest.param(
            each,
            id=f"ranks{each.ranks}-workers{each.workers}-{each.start}",
            marks=pytest.mark.skipif(each.start not in START_METHODS, reason=f"this platform has no {each.start}"),
        )
        for each in scenarios(options)
    ]
    # With the fixture's own scope, pytest would reorder the tests by scenario.
    metafunc.parametrize("repro_scenario", cases, indirect=True, scope="function")
