"""Tokens as the unit, where rows are packed, windowed or padded. Its place in the text that is due names each."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from repro_loader.history.passes import IN_THE_RANK, Pass, View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import Column, column_of, scrambled
from repro_loader.history.values.text import IGNORED, SHORTEST_ROW, Text
from repro_loader.ledger import chance
from repro_loader.ledger.account import NONE, UNKNOWN, UNREAD, Account, Basis, Bounds, Entry
from repro_loader.ledger.alignment import (
    Alignment,
    Span,
    covered,
    differences_in_counts,
    first_occurrences,
    first_pass,
    is_again,
    run_length_for,
    size_of,
    spans,
)
from repro_loader.ledger.diff import Tally
from repro_loader.ledger.table import Reader, Table
from repro_loader.wording import counted

_NOISE = 0.001  # of a text; cuts near repeated text put a count off by less
_FEWEST_ANCHORS = 0.3  # of the runs
_FEWEST_DISTINCT = 1 / 8  # of the runs; sliding windows repeat each a few times
_MOST_NATURAL = 0.25  # Where the data repeats more of its text, a fault could hide in that.
_MOST_SLACK = 1 / 8  # of what was read; in a short prefix, a tail would excuse readers that are copies
_SHARE_AT_THE_ENDS = 0.25  # A token is padding if this share of its occurrences fill the ends of rows.
_FEWEST_IN_COMMON = 0.005  # of the smaller of two texts
_QUOTED, _WITNESSES = 8, 3

_REPETITIVE = "the text is too repetitive to align"
_TOO_LITTLE = "the readers share some text, and too little was read to rule out chance"
_OTHER_TEXT = "other runs deliver text that the smallest one lacks, so it does not show all of it; pass source="


class Cutting(NamedTuple):
    """How one pipeline's batches are read as text."""

    is_time_first: bool
    padding: int | None
    k: int  # the length of the runs of tokens by which two texts are aligned


class InCommon(NamedTuple):
    spans: list[Span]  # of one text, which another has too
    telling: list[Span]  # those that are too long for stock phrases
    is_much: bool


@dataclass(eq=False)
class Tokens(Entry):
    table: Table
    cutting: Cutting
    by_reader: dict[Reader, Text]  # without padding
    closed: bool
    width: int  # the longest row, with its padding
    batch: int  # the most rows in a batch
    is_source: bool = False

    @classmethod
    def of(
        cls,
        trace: Trace,
        epoch: int,
        cutting: Cutting | None = None,
        passes: Sequence[Pass] = (),
        *,
        turned: bool = False,
    ) -> Tokens | None:
        """Return None unless the batches have text. With no `cutting`, one is chosen, with time first if `turned`."""
        table = Table.of(trace, epoch, View.BATCHES, passes=passes)
        turned = cutting.is_time_first if cutting else turned
        if not any(each.text for each in table.passes) or any(each.read and not each.text for each in table.passes):
            return None
        batches: dict[Reader, list[Text]] = defaultdict(list)
        for each, share in zip(table.passes, table.shares, strict=True):
            workers = share.workers.tolist() if table.stream_workers and share.workers is not None else None
            for text, worker in zip(each.text, workers or [IN_THE_RANK] * each.read, strict=False):
                reader = Reader(each.rank, None if worker == IN_THE_RANK else worker)
                batches[reader].append(text.transposed() if turned else text)
        by_reader = {reader: Text.joined(texts) for reader, texts in batches.items()}
        width = max(int(text.lengths.max(initial=1)) for text in by_reader.values())
        if not cutting:
            if width < SHORTEST_ROW:
                return None
            text = Text.joined(by_reader.values()).without(IGNORED)
            padding = _padding_of(text)
            cutting = Cutting(turned, padding, run_length_for(text.without(padding), width))
        return cls(
            table,
            cutting,
            {reader: text.without(IGNORED).without(cutting.padding) for reader, text in by_reader.items()},
            closed=all(each.whole and len(each.text) == each.read for each in table.passes),
            width=width,
            batch=max(len(text.lengths) for texts in batches.values() for text in texts),
        )

    def as_source(self, documents: Text) -> Tokens:
        by_reader = {Reader(0, None): documents.without(self.cutting.padding)}
        return dataclasses.replace(self, by_reader=by_reader, closed=True, is_source=True)

    @cached_property
    def text(self) -> Text:
        return Text.joined(self.by_reader.values())

    @cached_property
    def borders(self) -> Column:
        """Where each reader's share begins in `text`."""
        return np.cumsum([0, *self.sizes])

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.by_reader.values()))

    @property
    def tail(self) -> int:
        """The tokens of one batch and one unfinished row for each reader."""
        return len(self.by_reader) * (self.batch + 1) * self.width

    @property
    def noise(self) -> int:
        return 2 * self.cutting.k + int(_NOISE * len(self))

    @cached_property
    def own_repeats(self) -> int:
        return sum(size_of(self._repeated_in(text)) for text in self.by_reader.values())

    @cached_property
    def row_names(self) -> Column:
        """One number for the contents of each row."""
        text = self.text
        within = np.arange(len(text)) - np.repeat(text.starts[:-1], text.lengths.astype(np.intp))
        sums = np.cumsum(scrambled(text.tokens.astype(np.uint64) << np.uint64(24) | within.astype(np.uint64), ""))
        return np.diff(np.append(np.uint64(0), sums)[text.starts])

    def first(self, counts: Sequence[int], *, closed: bool = False) -> Tokens:
        pairs = zip(self.by_reader.items(), counts, strict=True)
        by_reader = {reader: text.first(count) for (reader, text), count in pairs}
        return dataclasses.replace(self, by_reader=by_reader, closed=closed)

    def aligned_with(self, due: Tokens) -> Alignment:
        return Alignment(due.text, self.text, self.cutting.k)

    def _repeated_in(self, text: Text) -> list[Span]:
        k = self.cutting.k
        return spans(covered(is_again(first_occurrences(text, k)), k), 2 * k)

    def _shared(self) -> list[tuple[Span, int]]:
        """Return the spans that an earlier reader has too, each with its place there."""
        firsts, k = first_occurrences(self.text, self.cutting.k), self.cutting.k
        own_start = self.borders[np.searchsorted(self.borders, np.arange(len(firsts)), side="right") - 1]
        found = spans(covered(is_again(firsts) & (firsts < own_start), k), 2 * k)
        return [(span, int(firsts[span.start])) for span in found]

    # Counting

    def _account(self, size: int, *counts: Any, **others: Any) -> Account:
        return Account(size, *counts, **others).but(noun="token", noise=self.noise)

    def against(self, due: Tokens) -> Account:
        alignment = self.aligned_with(due)
        if alignment.distinct_share < _FEWEST_DISTINCT:
            return self._account(len(due)).left_open(_REPETITIVE)
        foreign = size_of(spans(alignment.foreign, 4 * self.cutting.k))
        # Copies in the data have no anchors, but more of the same text than was due is repeated all the same.
        found, surplus = alignment.repeats(), len(self) - len(due) - int(alignment.foreign.sum())
        repeated = Bounds.exactly(max(size_of(found), surplus))
        lost = Bounds.exactly(alignment.lost)
        if foreign > self.tail + due.noise and not due.is_source:
            lost = lost.left_open(_OTHER_TEXT)
        if lost.doubt or (len(due.sizes) > 1 and self.table is due.table):  # What they share is in no reference.
            repeated = Bounds(repeated.low, repeated.low + size_of([span for span, _ in self._shared()]), _TOO_LITTLE)
        elif not self.closed and alignment.anchored_share < _FEWEST_ANCHORS:
            repeated = repeated.left_open(_REPETITIVE)
        return self._account(
            len(due),
            lost,
            repeated,
            gaps=partial(self._gaps, due, alignment),
            repeats=partial(self._repeats, due, alignment, found),
            could_be_padding=not self._are_scattered(alignment, found),
        )

    def _are_scattered(self, alignment: Alignment, found: list[Span]) -> bool:
        """Padding repeats whole rows or documents, which begin and end within rows once for each reader."""
        return size_of(alignment.scattered(found)) > 2 * len(self.sizes) * self.width + self.noise

    def beside(self, usual: Tokens) -> Account:
        length = min(len(usual), len(self))
        window = self.first([length // len(self.sizes)] * len(self.sizes))
        pairs = window._shared()
        shared = size_of([span for span, _ in pairs])
        natural = self._repeated_in(usual.first([length // len(usual.sizes)] * len(usual.sizes)).text)
        # The tokens of one span come or go together, so they are counted in pieces as long as a row or a usual span.
        piece = max(self.width, size_of(natural) / max(1, len(natural)))
        hits, by_nature = int(shared / piece), math.ceil(size_of(natural) / piece)
        if chance.too_many(hits, hits + by_nature, 1 / 2):
            repeated = Bounds.exactly(shared)
        elif size_of(natural) > _MOST_NATURAL * length and shared > window.tail:
            repeated = NONE.left_open(_REPETITIVE)
        elif shared > size_of(natural) + min(window.tail, _MOST_SLACK * len(window)):
            repeated = NONE.left_open(_TOO_LITTLE)
        else:  # Readers that are far apart in a long text could meet later on.
            foreign = np.split(window.aligned_with(usual).foreign, window.borders[1:-1])
            repeated = NONE if all(2 * own.sum() <= len(own) for own in foreign) else UNKNOWN
        return self._account(
            len(window), UNKNOWN, repeated, repeats=partial(window._holders, pairs), basis=Basis.READERS
        )

    def going_on_from(self, unbroken: Tokens) -> Account:
        if len(self.sizes) != len(unbroken.sizes):  # The order in which other readers go through a text is not known.
            return self._account(len(unbroken)).left_open(UNREAD)
        k = self.cutting.k
        length = min(first_pass(unbroken.text, k) or len(unbroken), len(self))
        expected = unbroken.text.first(length)
        gaps = spans(Alignment(expected, self.text.first(length), k).unmatched, k)
        lost = size_of([span for span in gaps if span.end < length])
        repeated = size_of(Alignment(expected, self.text.first(length - lost), k).repeats())
        return self._account(len(unbroken), Bounds.exactly(lost), Bounds.exactly(repeated)).left_open(UNREAD)

    def in_common_with(self, other: Tokens) -> InCommon:
        k = run_length_for(other.text, min(self.width, other.width))
        found = Alignment(other.text, self.text, k).shared_with_rare_text()
        long = [span for span in found if span.size >= min(6 * k, self.width // 2)]
        return InCommon(found, long, size_of(long) > _FEWEST_IN_COMMON * min(len(self), len(other)))

    def steps_with(self, found: list[Span]) -> Column:
        """Return the numbers of the batches that hold a part of these spans. Each rank must be one reader."""
        steps = [step for each in self.table.passes for step, text in enumerate(each.text) for _ in text.lengths]
        rows = (range(self.text.row_at(span.start), self.text.row_at(span.end - 1) + 1) for span in found)
        return column_of([steps[row] for of_span in rows for row in of_span])

    # Passes

    def own_passes(self) -> list[int] | None:
        lengths = [first_pass(text, self.cutting.k) for text in self.by_reader.values()]
        return list(filter(None, lengths)) if all(lengths) else None

    def has_every_reader_begun_again(self) -> bool:
        return all(size_of(self._repeated_in(text)) > _MOST_SLACK * len(text) for text in self.by_reader.values())

    def one_pass(self) -> Tokens | None:
        lengths = self.own_passes()
        return self.first(lengths, closed=True) if lengths else None

    def departs_from(self, other: Tokens) -> bool:
        """A packer that loses other remainders each time repeats no text, and keeps most."""
        new = size_of(spans(self.aligned_with(other).foreign, 2 * self.cutting.k))
        if new <= max(other.tail, self.noise):
            return False
        # What the data itself holds twice comes twice in both. What is drawn comes as often as chance has it.
        unmatched, uneven = differences_in_counts(other.text, self.text, self.cutting.k)
        return 3 * new > len(self) or 4 * uneven > unmatched

    def includes(self, other: Tokens) -> bool:
        return size_of(spans(self.aligned_with(other).unmatched, 2 * self.cutting.k)) <= self.tail + other.noise

    # Witnesses

    def _reader_at(self, place: int) -> Reader:
        return list(self.by_reader)[int(np.searchsorted(self.borders, place, side="right")) - 1]

    def _place(self, token: int) -> str:
        row = self.text.row_at(token)
        where = f"row {row} in the smallest run"
        if self.is_source:
            where = f"document {row} in the source" if len(self.text.lengths) > 1 else "the source"
        return f"token {token - self.text.starts[row]} of {where}"

    def quote(self, span: Span) -> str:
        shown = ", ".join(map(str, self.text.tokens[span.start : min(span.end, span.start + _QUOTED)].tolist()))
        return f"{counted(span.size, 'token')} [{shown}{', ...' if span.size > _QUOTED else ''}]"

    def _gaps(self, due: Tokens, alignment: Alignment) -> list[str]:
        found = longest(spans(alignment.unmatched))
        return [f"never delivered: {due.quote(span)}, at {due._place(span.start)}" for span in found]

    def _repeats(self, due: Tokens, alignment: Alignment, found: list[Span]) -> list[str]:
        lines = []
        for span in longest(found):
            place = int(alignment.places[span.start])
            first, second = self._reader_at(int(alignment.earliest[place])), self._reader_at(span.start)
            who = f"twice from {first}" if first == second else f"from {first} and {second}"
            lines.append(f"{self.quote(span)}, at {due._place(place)}, came {who}")
        return lines or self._holders(self._shared())

    def _holders(self, shared: list[tuple[Span, int]]) -> list[str]:
        firsts = dict(shared)
        return [
            f"{self.quote(span)} came from {self._reader_at(firsts[span])} and {self._reader_at(span.start)}"
            for span in longest(list(firsts))
        ]


def longest(found: list[Span]) -> list[Span]:
    return sorted(found, key=lambda span: -span.size)[:_WITNESSES]


def _padding_of(text: Text) -> int | None:
    starts, ends = text.starts[:-1][text.lengths > 1], text.starts[1:][text.lengths > 1] - 1
    doubled = [
        text.tokens[edge][text.tokens[edge] == text.tokens[edge + step]] for edge, step in ((starts, 1), (ends, -1))
    ]
    tally = Tally.of(np.concatenate(doubled))
    if not len(tally.names):
        return None
    token = int(tally.names[tally.counts.argmax()])
    others = np.concatenate([[-1], np.flatnonzero(text.tokens != token), [len(text)]])
    leading = np.minimum(others[np.searchsorted(others, starts)], ends + 1) - starts
    trailing = ends - np.maximum(others[np.searchsorted(others, ends, side="right") - 1], starts - 1)
    at_the_ends = int(leading[leading > 1].sum() + trailing[trailing > 1].sum())
    return token if at_the_ends >= _SHARE_AT_THE_ENDS * (len(text) - len(others) + 2) else None
