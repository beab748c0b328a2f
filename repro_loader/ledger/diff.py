"""The one comparison of samples: which were lost, repeated, new, moved or changed.

Both sides are the names of samples in the order of delivery. They are multisets, as data may hold equal samples.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from repro_loader.history.values.rows import Column, scrambled

_MANY = 1 << 16
_ENOUGH_OF_A_SECOND_PASS = 32  # names
_MOST_COPIES = 1 / 4  # of the distinct names in a pass; draws with replacement repeat far more before they reach all
_MOST_COPIES_AT_THE_END = 8  # of a pass, after its last new name


class Tally(NamedTuple):
    names: Column  # distinct, ascending
    counts: Column

    @classmethod
    def of(cls, names: Column) -> Tally:
        if len(names) > _MANY and names.dtype.kind == "u" and names.max() < 2 * len(names):
            counts = np.bincount(names.astype(np.intp))  # Indices are dense, and counting them is faster than sorting.
            present = np.flatnonzero(counts)
            return cls(present.astype(names.dtype), counts[present].astype(np.int32))
        ordered = np.sort(names)
        begins = np.ones(len(ordered), bool)
        begins[1:] = ordered[1:] != ordered[:-1]
        if begins.all():  # the usual case, which may have millions of names
            return cls(ordered, np.ones(len(ordered), np.int32))
        return cls(ordered[begins], np.diff(np.flatnonzero(begins), append=len(ordered)).astype(np.int32))

    def count_of(self, names: Column) -> Column:
        if not len(self.names):
            return np.zeros(len(names), np.int32)
        if len(names) == len(self.names) and np.array_equal(names, self.names):
            return self.counts
        places = np.searchsorted(self.names, names).clip(max=len(self.names) - 1)
        return np.where(self.names[places] == names, self.counts[places], 0)


def distinct(names: Column) -> Column:
    return Tally.of(names).names


def among(names: Column, known: Column) -> Column:
    """Tell for each of `names` whether it is one of `known`."""
    return Tally.of(known).count_of(names) > 0


def repeats_in(names: Column) -> int:
    return len(names) - len(distinct(names))


def until_repeat(names: Column) -> int:
    """Return how many of the first names are all different."""
    order = np.argsort(names, kind="stable")
    again = order[1:][names[order[1:]] == names[order[:-1]]]
    return int(again.min(initial=len(names)))


def pass_length(names: Column) -> int | None:
    """Return the length of a pass, if the same names are seen to come again and again, in any order.

    The data may hold a few copies. Then only a whole second pass shows where the first one ends.
    """
    firsts = np.unique(names, return_index=True)[1]
    last_new = int(firsts.max(initial=0)) + 1
    longest = min(last_new + _MOST_COPIES_AT_THE_END, len(firsts) + max(1, int(_MOST_COPIES * len(firsts))))
    for length in range(last_new, longest + 1):
        if len(names) - length < (length if length > len(firsts) else min(length, _ENOUGH_OF_A_SECOND_PASS)):
            break
        whole, rest = np.split(names, [len(names) // length * length])
        passes = np.sort(whole.reshape(-1, length))
        if (passes == passes[0]).all() and not diff(passes[0], rest).surplus:
            return length
    return None


@dataclass
class Diff:
    expected: Column
    observed: Column
    due: Tally  # of the expected names
    got: Tally  # of the observed ones

    @cached_property
    def lost(self) -> Column:
        """Each name as many times as it is short."""
        return np.repeat(self.due.names, (self.due.counts - self.got.count_of(self.due.names)).clip(min=0))

    @cached_property
    def repeated(self) -> Column:
        """Each name as many times as it comes too often. One that was not expected may come once."""
        surplus = self.got.counts - self.due.count_of(self.got.names).clip(min=1)
        return np.repeat(self.got.names, surplus.clip(min=0))

    @cached_property
    def new(self) -> Column:
        """The names that were not expected."""
        return np.compress(self.due.count_of(self.got.names) == 0, self.got.names)

    @property
    def surplus(self) -> int:
        """How many deliveries were not expected."""
        return len(self.repeated) + len(self.new)

    @property
    def kept(self) -> Column:
        """The observed rows whose samples were expected."""
        return np.flatnonzero(self.due.count_of(self.observed))

    @property
    def moved(self) -> bool:
        """Whether the samples that both have come in another order."""
        expected, observed = self.expected[self.got.count_of(self.expected) > 0], self.observed[self.kept]
        length = min(len(expected), len(observed))
        return not np.array_equal(expected[:length], observed[:length])

    def changed(self, expected_contents: Column, observed_contents: Column) -> Column:
        """Return the observed rows whose sample was expected, and never comes with the expected contents.

        A repeat that pads an epoch may rightly differ from the first copy.
        """
        expected = scrambled(self.expected, "name") + scrambled(expected_contents, "contents")
        observed = scrambled(self.observed, "name") + scrambled(observed_contents, "contents")
        intact = self.observed[among(observed, expected)]
        return np.flatnonzero(among(self.observed, self.expected) & ~among(self.observed, intact))


def diff(expected: Column, observed: Column) -> Diff:
    return Diff(expected, observed, Tally.of(expected), Tally.of(observed))


def begin_alike(one: Column, other: Column) -> bool:
    """Tell whether the shorter of the two is the start of the longer."""
    return np.array_equal(one[: len(other)], other[: len(one)])
