"""What a recipe truly loses and repeats, and how a verdict stands against that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from .recipes import LATE_MISTAKES, RESUME_MISTAKES, WIDTH, Recipe

NAMES = OVERLAP, MISSING, RESUME = "shard-overlap", "missing-samples", "resume-mismatch"
WRONG = ("false pass", "false error")


def faults(recipe: Recipe, ranks: int, workers: int) -> set[str]:
    """Return the checks that the first epoch violates on these counts, by more than the documented slack."""
    workers = 1 if recipe.source == "indexed" else max(1, workers)
    shares = [recipe.share(0, rank, ranks, worker, workers) for rank in range(ranks) for worker in range(workers)]
    counts = np.bincount(np.concatenate(shares), minlength=recipe.size)
    if recipe.packs:  # Each reader may also leave a row unfinished, and alignment may be a little off.
        units = recipe.lengths(np.arange(recipe.size))
        slack = len(shares) * (recipe.batch + 2) * WIDTH + 2 * WIDTH + units.sum() // 1000
    else:
        units, slack = np.ones(recipe.size), len(shares) * recipe.batch
    amounts = {OVERLAP: units @ np.maximum(0, counts - 1), MISSING: units @ (counts == 0)}
    return {name for name, amount in amounts.items() if amount > slack}


def grades(
    recipe: Recipe, counts: Iterable[tuple[int, int]], statuses: Mapping[str, str], parts: Mapping[str, str]
) -> dict[str, str]:
    """Grade each check's status. `counts` are the ranks and workers that were run, and `parts` what a pass names."""
    violated = {name for ranks, workers in counts for name in faults(recipe, ranks, workers)}
    violated |= {RESUME} if recipe.mistake in RESUME_MISTAKES else set()
    found = {}
    for name in NAMES if recipe.resumes else NAMES[:2]:
        status = statuses[name]
        is_mistaken = recipe.mistake is not None and (recipe.mistake in RESUME_MISTAKES) == (name == RESUME)
        if status == "failed":
            found[name] = "caught" if is_mistaken else "false error"
        elif status == "passed" and name in violated:
            # Nobody can read an endless stream to its end, so a pass may speak of the part before the mistake.
            is_beyond = recipe.source == "endless" and recipe.mistake in LATE_MISTAKES and "the first" in parts[name]
            found[name] = "passed on an earlier part" if is_beyond and "batches" in parts[name] else "false pass"
        elif status == "passed":
            found[name] = "rightly passed"
        elif statuses[OVERLAP] == "failed" and name == MISSING:
            found[name] = "left to the overlap"
        else:
            found[name] = "blind to a fault" if name in violated else "blind, with no fault"
    return found
