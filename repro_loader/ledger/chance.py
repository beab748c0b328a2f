"""The one test of "too many for chance", for every rule that rests on odds."""

from __future__ import annotations

import math
from collections.abc import Sequence

# How often one such test may accuse a correct pipeline. A check makes dozens of them and a suite thousands.
ERROR_RATE = 1e-6


def is_too_rare(log_chance: float, occasions: int = 1) -> bool:
    """Tell whether something with this natural logarithm of its chance is too rare to happen on so many occasions."""
    return log_chance + math.log(max(1, occasions)) < math.log(ERROR_RATE)


def too_many(hits: int, trials: int, chance: float, occasions: int = 1) -> bool:
    """Tell whether so many hits are too many for independent trials that each hit with this chance."""
    if hits <= trials * chance:
        return False
    if chance <= 0:
        return True
    # Chernoff's bound on the binomial tail never understates it, and is exact where every trial hits.
    log_chance = -hits * math.log(hits / trials / chance)
    if misses := trials - hits:
        log_chance -= misses * math.log(misses / trials / (1 - chance))
    return is_too_rare(log_chance, occasions)


def too_many_or_few(hits: int, trials: int, chance: float, occasions: int) -> bool:
    return too_many(hits, trials, chance, 2 * occasions) or too_many(trials - hits, trials, 1 - chance, 2 * occasions)


def log_chance_of_no_repeat(draws: int, population: int) -> float:
    """Return how likely draws with replacement are to be all different."""
    return math.lgamma(population + 1) - math.lgamma(population - draws + 1) - draws * math.log(population)


def log_chance_of_no_gap(draws: int, population: int) -> float:
    """Return at most how likely draws with replacement are to reach everything. Equal weights are the best case."""
    return population * math.log1p(-((1 - 1 / population) ** draws))


def log_chance_of_these_counts(counts: Sequence[int]) -> float:
    """Return at most how likely draws with replacement are to give each item so often, whatever the weights."""
    draws = sum(counts)
    return math.lgamma(draws + 1) + sum(count * math.log(count / draws) - math.lgamma(count + 1) for count in counts)


def log_chance_of_one_order(items: int) -> float:
    """Return how likely two fair shuffles are to agree."""
    return -math.lgamma(items + 1)
