"""The scenarios that a test's own code is run under, one after another."""

from __future__ import annotations

import itertools

from repro_loader.settings.options import Options
from repro_loader.settings.profiles import PROFILES, USUAL_PROCESSES
from repro_loader.settings.scenario import Scenario


def scenarios_of(options: Options) -> list[Scenario]:
    """Return the product of what the user chose, with a profile's slow or large corners left out."""
    profile = PROFILES[options.profile]
    group = options.fewest_ranks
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
