"""What a stream owes, as the user's policy and the smallest run show it: which units, and with what slack."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import numpy as np

from repro_loader.ledger import chance
from repro_loader.ledger.account import NONE, Account, Bounds, Entry
from repro_loader.ledger.diff import diff, distinct
from repro_loader.ledger.samples import Samples


class Contract(enum.Enum):
    """How the pipeline goes through its data."""

    ONCE = "each unit comes once, or as often as the data holds it"
    PADDED = "each sample comes, and some come again, as where each bucket is filled up to whole batches"
    DRAWN = "any units may come, with replacement or as another subset each time, but readers must not be copies"


def contract_of(epochs: Sequence[Entry], policy: str) -> Contract:
    """`epochs` are those of the smallest run."""
    first = epochs[0]
    if policy != "auto":
        return Contract.DRAWN if policy == "any" else Contract.ONCE
    whole = [each for each in epochs if each.closed and len(each)]
    if isinstance(first, Samples) and first.identity.is_exact and _repeats_by_choice(first):
        if first.closed:
            return Contract.PADDED if _reach_the_same_samples(cast("list[Samples]", whole)) else Contract.DRAWN
        return Contract.ONCE if first.one_pass() else Contract.DRAWN
    # Readers that overlap each other, and never themselves, leave out other samples each time with no subset drawn.
    if isinstance(first, Samples) and not first.own_repeats and first.repeats >= len(first.sizes):
        return Contract.ONCE
    # An epoch may grow or shrink, as in a curriculum, and still be settled.
    changes = (pair for pair in pairwise(whole) if pair[1].departs_from(pair[0]))
    is_settled = all(one.includes(other) or other.includes(one) for one, other in changes)
    return Contract.ONCE if is_settled else Contract.DRAWN


def _repeats_by_choice(entry: Samples) -> bool:
    """Tell whether a sampler asks for more repeats than fill up a last batch, or for repeats in place of others."""
    if not entry.own_repeats or not entry.closed:
        return bool(entry.own_repeats)
    lacking = (entry.dataset_size or 0) - len(entry) + entry.repeats
    return entry.repeats >= entry.tail or (0 < lacking < entry.tail + entry.repeats and not entry.table.drop_last)


def _reach_the_same_samples(epochs: list[Samples]) -> bool:
    """Tell whether every epoch has the same samples, in too few deliveries or too evenly for that to be luck."""
    samples = distinct(epochs[0].names)
    if not all(np.array_equal(distinct(each.names), samples) for each in epochs):
        return False
    # Unless the dataset has just so many, the first epoch only says which samples there are.
    tests = epochs if epochs[0].dataset_size == len(samples) else epochs[1:]
    log_chance = sum(chance.log_chance_of_no_gap(len(each), len(samples)) for each in tests)
    # Draws would not give each sample equally often again, in another order.
    changes = [diff(epochs[0].names, each.names) for each in epochs[1:]]
    if changes and all(each.moved and not each.surplus for each in changes):
        log_chance = min(log_chance, chance.log_chance_of_these_counts(epochs[0].tally.counts.tolist()))
    return chance.is_too_rare(log_chance) or epochs[0].one_pass() is not None


def owed(entry: Samples, policy: str, contract: Contract) -> Samples:
    """Return the samples that an epoch of the smallest run shows to be due. Only one reader's repeats can be copies."""
    is_a_set = entry.identity.reliable and (entry.identity.is_exact or not entry.own_repeats)
    due = entry.each_once() if is_a_set else dataclasses.replace(entry)
    size = entry.dataset_size or 0
    # Under `auto` a sampler may keep to a part of its dataset, unless it fills that part up to the length of the whole.
    fills_up = contract is Contract.PADDED and 0 <= size - len(entry) < (entry.tail if entry.table.drop_last else 1)
    if size and (policy != "auto" or size - len(due) < entry.tail or fills_up):
        due.size = size
    return due


def with_slack(account: Account, got: Entry, policy: str, padding: Bounds = NONE) -> Account:
    """A policy allows a tail of repeats or of gaps. `padding` is what the smallest run's own repeats explain."""
    tail = got.tail - 1
    # Data that is hardly longer than a tail could be repeated whole within it.
    surely = min(tail, max(account.size // 2, len(got.sizes) - 1))
    may_repeat = Bounds(surely, tail) if policy in ("padded", "auto") and account.could_be_padding else NONE
    may_lose = tail if policy in ("dropped", "auto") else 0
    if policy == "auto" and account.lost.low and not got.noise and padding == NONE:
        # Padding evens out the ranks, and dropping the last batch may then cut something else.
        table = got.table
        has_dropped = table.drop_last or (table.may_have_dropped and account.lost.low > account.repeated.low)
        may_repeat = Bounds.exactly(len(table.passes) - 1 if has_dropped else 0)
    return account.but(
        may_repeat=Bounds(may_repeat.low + padding.low + got.noise, may_repeat.high + padding.high + got.noise),
        may_lose=Bounds.exactly(may_lose + got.noise),
    )


def padding_for(got: Samples, epochs: Sequence[Samples]) -> Bounds:
    """Return how many repeats fill up groups of samples on these ranks, given how the smallest run fills them.

    Each group takes at most one more batch on each further rank. So one of several batches grows by at most half.
    """
    usual, table = epochs[0], epochs[0].table
    steps = table.steps()
    is_repeat = np.ones(len(usual), bool)
    is_repeat[np.unique(usual.names, return_index=True)[1]] = False
    groups = len(distinct(steps[is_repeat]))
    in_batch = np.column_stack([steps, usual.names])
    pairs, counts = np.unique(in_batch, axis=0, return_counts=True)
    of_one_batch = len(distinct(pairs[counts > 1, 0]))
    more_ranks = max(0, len(got.table.passes) / len(table.passes) - 1)
    further = int(more_ranks * table.batch * min(groups, (len(distinct(steps)) + of_one_batch) / 2))
    # Repeats that are the same in every epoch may as well be weights, which more ranks do not change.
    may_be_weights = not any(diff(usual.names, each.names).surplus for each in epochs[1:])
    own = max(each.repeats for each in epochs)
    return Bounds(own + (0 if may_be_weights else further), own + further)
