"""Map one text onto another, as a sequence aligner does, through the runs of `k` tokens that both have.

A run is an anchor if the reference has it once, and repeats nothing nearby. Only anchors can show a repeat, since text
that the data itself holds twice may rightly come twice. A run lies within one row, so a few tokens at the cuts and at
the ends of documents match nothing. They do so on both sides, so a loss is what the reference has unmatched beyond
what the delivered text has.

Everything rests on one sort of all the runs, which takes 12 bytes for each token.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from repro_loader.history.values.rows import Column, scrambled
from repro_loader.history.values.text import Text
from repro_loader.ledger.diff import among, distinct

NO_RUN = -1  # where fewer than `k` tokens are left in the row

_CHUNK = 1 << 18
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_RUN_LENGTHS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
_SAMPLED_TOKENS = 1 << 17  # for choosing `k`
_WORTH_A_LONGER_RUN = 0.03  # more of the runs are then distinct
_SURELY_OLD = 0.9  # of the text that follows a first pass
_MOST_OF_A_PASS = 0.75  # A shuffle buffer holds the rest back for the next one.
_MOST_PASSES = 8  # that are looked at


class Span(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def first_occurrences(text: Text, k: int) -> Column:
    """Return for each place where the run that begins there first occurs, or `NO_RUN`."""
    has_run = np.ones(len(text), bool)
    for back in range(1, k):
        has_run[text.starts[1:][text.lengths >= back] - back] = False
    # A key is a run's hash with its place in the low bits, so that equal runs sort by place.
    bits, keys, count = np.uint64(len(text).bit_length()), np.empty(int(has_run.sum()), np.uint64), 0
    for start in range(0, len(text), _CHUNK):
        places = np.flatnonzero(has_run[start : start + _CHUNK])
        tokens = scrambled(text.tokens[start : start + _CHUNK + k], "")
        hashes = np.zeros(max(0, len(tokens) - k + 1), np.uint64)
        for offset in range(k):
            hashes = (hashes + tokens[offset:][: len(hashes)]) * _MULTIPLIER
        keys[count : count + len(places)] = hashes[places] >> bits << bits | (places + start).astype(np.uint64)
        count += len(places)
    keys.sort()
    firsts, latest = np.full(len(text), NO_RUN, np.int32), keys[:1]
    for start in range(0, len(keys), _CHUNK):
        chunk = np.concatenate([latest, keys[start : start + _CHUNK]])
        hashes, places = chunk >> bits, (chunk & (np.uint64(1) << bits) - np.uint64(1)).astype(np.int32)
        leaders = np.maximum.accumulate(np.where(np.append(True, hashes[1:] != hashes[:-1]), np.arange(len(chunk)), 0))
        firsts[places[1:]], latest = places[leaders[1:]], chunk[leaders[-1:]]
    return firsts


def covered(starts: Column, k: int) -> Column:
    """Tell for each token whether it lies in one of the runs that begin where `starts` is true."""
    inside: Column = starts.copy()
    reach = 1
    while reach < k:
        step = min(reach, k - reach)
        inside[step:] |= inside[:-step].copy()
        reach += step
    return inside


def spans(inside: Column, shortest: int = 1) -> list[Span]:
    edges = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2)
    return [Span(*edge) for edge in edges[edges[:, 1] - edges[:, 0] >= shortest].tolist()]


def size_of(found: list[Span]) -> int:
    return sum(span.size for span in found)


def is_again(firsts: Column) -> Column:
    again: Column = (firsts != NO_RUN) & (firsts != np.arange(len(firsts), dtype=np.int32))
    return again


def distinct_share(firsts: Column) -> float:
    return 1 - int(is_again(firsts).sum()) / max(1, int((firsts != NO_RUN).sum()))


def differences_in_counts(one: Text, other: Text, k: int) -> tuple[int, int]:
    """Return how many runs only one text has, and by how many the counts differ of the runs that both have."""
    firsts = first_occurrences(Text.joined([one, other]), k)
    in_one, in_other = (
        np.bincount(each[each != NO_RUN], minlength=len(firsts)) for each in np.split(firsts, [len(one)])
    )
    apart, in_both = np.abs(in_one - in_other), (in_one > 0) & (in_other > 0)
    return int(apart[~in_both].sum()), int(apart[in_both].sum())


def run_length_for(text: Text, longest_row: int) -> int:
    """Return the shortest `k` beyond which runs hardly become more distinct: a few words, or a few dozen letters."""
    sample = text.first(_SAMPLED_TOKENS)
    if len(distinct(sample.tokens)) ** 2 > len(sample) and (length := first_pass(sample, 4)):
        sample = sample.first(length)  # Later passes would hide how distinct the runs of one are.
    lengths = [k for k in _RUN_LENGTHS if 3 * k <= longest_row] or [1]
    counts = [distinct_share(first_occurrences(sample, k)) for k in lengths]
    for k, count, longer in zip(lengths, counts, counts[1:], strict=False):
        if longer <= count * (1 + _WORTH_A_LONGER_RUN):
            return k
    return lengths[-1]


def first_pass(text: Text, k: int) -> int | None:
    """Return after how many tokens a reader begins its text again, if it is seen to.

    There new text gives way to old all at once. Windows that are drawn at random grow old little by little.
    """
    firsts = first_occurrences(text, k)
    old = covered(is_again(firsts), k)
    end = int(np.argmax(np.cumsum(1 - 2 * old.astype(np.int8), dtype=np.int32))) + 1 if len(text) else 0
    following = old[end : end + end // 4]
    if not 10 * len(following) >= end >= 2 * int(text.lengths.max(initial=1)):
        return None
    if min(following.mean(), old[end:].mean()) < _SURELY_OLD:
        return None
    # Each later pass has all the text again. Copies of a few documents, in any order, do not.
    for start in range(end, min(len(text) - end, _MOST_PASSES * end) + 1, end):
        was_delivered = np.zeros(len(text) + 1, bool)
        was_delivered[firsts[start : start + end]] = True
        if covered(was_delivered[firsts[:end]] & (firsts[:end] != NO_RUN), k).mean() < _MOST_OF_A_PASS:
            return None
    return end


@dataclass(eq=False)
class Alignment:
    reference: Text
    delivered: Text
    k: int

    def __post_init__(self) -> None:
        firsts, size = first_occurrences(Text.joined([self.reference, self.delivered]), self.k), len(self.reference)
        self._own = firsts[:size]
        # For each delivered run, where the reference first has it. Runs that it lacks all point past its end.
        self.places = firsts[size:]
        self.places[(self.places == NO_RUN) | (self.places >= size)] = size

    def _marked(self, places: Column) -> Column:
        """Return a flag for each place in the reference, and a false one for the place past its end."""
        marks = np.zeros(len(self.reference) + 1, bool)
        marks[places] = True
        marks[-1] = False
        return marks

    @cached_property
    def anchors(self) -> Column:
        again = is_again(self._own)
        repeated = self._marked(self._own[again])[:-1] | again
        # A cut in one copy of repeated text makes the runs across it look single in the other.
        near = covered(repeated, self.k + 1) | covered(repeated[::-1], self.k + 1)[::-1]
        return np.append((self._own != NO_RUN) & ~near, False)

    @property
    def anchored_share(self) -> float:
        return int(self.anchors.sum()) / max(1, int((self._own != NO_RUN).sum()))

    @property
    def distinct_share(self) -> float:
        return distinct_share(self._own)

    @cached_property
    def unmatched(self) -> Column:
        """The tokens of the reference that were not found among the delivered ones."""
        return ~self.text_at(self.places)

    def text_at(self, places: Column) -> Column:
        """Tell for each token of the reference whether it lies in one of these runs, or in a copy of one."""
        return covered(self._marked(places)[self._own], self.k)

    @cached_property
    def foreign(self) -> Column:
        """The delivered tokens that were not found in the reference."""
        return ~covered(self.places < len(self.reference), self.k)

    @cached_property
    def lost(self) -> int:
        """A token that the reference has nowhere, such as an added separator, stands for none of its tokens."""
        could_be_ours = among(self.delivered.tokens[self.foreign], distinct(self.reference.tokens))
        return max(0, int(self.unmatched.sum()) - int(could_be_ours.sum()))

    @cached_property
    def earliest(self) -> Column:
        """For each place in the reference, where its run was first delivered."""
        earliest = np.zeros(len(self.reference) + 1, np.int32)
        earliest[self.places[::-1]] = np.arange(len(self.places), dtype=np.int32)[::-1]
        return earliest

    def repeats(self) -> list[Span]:
        """Return the delivered spans that had come before."""
        is_repeat = self.earliest[self.places] != np.arange(len(self.places), dtype=np.int32)
        # A phrase that the data holds twice looks single where the reference cuts it, but not over this length.
        return spans(covered(is_repeat & self.anchors[self.places], self.k), 2 * self.k)

    def scattered(self, repeats: list[Span]) -> list[Span]:
        """Return the repeats that lie in rows of mostly new text. Padding an epoch repeats whole rows or documents."""
        is_old = (self.earliest[self.places] != np.arange(len(self.places))) & (self.places < len(self.reference))
        old, text = covered(is_old, self.k), self.delivered
        rows = [(span, text.row_at(span.start)) for span in repeats]
        return [span for span, row in rows if old[text.starts[row] : text.starts[row + 1]].mean() < 1 / 2]

    def shared_with_rare_text(self) -> list[Span]:
        """Return the delivered spans that the reference has too, unless it has them all over, like a preamble."""
        counts = np.bincount(self._own[self._own != NO_RUN], minlength=len(self.reference) + 1)
        usual = np.median(counts[counts > 0]) if counts.any() else 1
        is_rare = (counts > 0) & (counts < 2 * np.ceil(usual))
        return spans(covered(is_rare[self.places], self.k), 2 * self.k)
