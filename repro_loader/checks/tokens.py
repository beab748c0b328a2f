"""Coverage where rows are packed, windowed or padded, so that the unit is the token.

The reference is the `source`, or else the baseline's first pass. How a run is held against it depends on what is known:

- A whole epoch against all the text. Repeats and losses are counted.
- An endless stream against all the text. Readers must share nothing within the first pass, and text is lost only once
  every reader has begun again.
- A prefix, windows drawn at random, or windows that slide. Readers must share no more than the baseline repeats.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from repro_loader.checks.check import Fact, Statement, Statements, Unchecked
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.random_batches import are_drawn
from repro_loader.errors import UsageError
from repro_loader.samples import chance
from repro_loader.samples.alignment import (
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
from repro_loader.samples.diff import among, distinct
from repro_loader.samples.readings import Reading
from repro_loader.trace.events import Source
from repro_loader.trace.passes import View
from repro_loader.trace.text import Text
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted

_OVERLAP, _MISSING = "shard-overlap", "missing-samples"
_UNREAD = "only a prefix of the text was read; raise max_batches= to read it all"
_DRAWN = 'the text is drawn at random, so none is due; coverage="any" accepts that'
_REPETITIVE = "the text is too repetitive to align"
_TOO_LITTLE = "the readers share some text, and too little was read to rule out chance"
_OTHER_TEXT = "other runs deliver text that the smallest one lacks, so it does not show all of it; pass source="
_CARRY_OVER = "Carry what is left of the buffer over into the next row, and split the documents over the readers once."

_NOISE = 0.001  # of the reference; cuts near repeated text put a count off by less
_FAIR_SHARE = 0.8  # A reader with a smaller share than the others begins its second pass early.
_FEWEST_ANCHORS = 0.3  # of the runs
_FEWEST_DISTINCT = 1 / 8  # of the runs; sliding windows repeat each a few times
_FEWEST_ALIGNED = 0.1  # of the tokens in rows that the baseline lacks, for them to be its text cut anew
_MOST_NATURAL = 0.25  # Where the baseline repeats more of its text, a fault could hide in that.
_MOST_SURPLUS = 0.25  # of the baseline's tokens, where windows slide
_MOST_SLACK = 1 / 8  # of what was read; in a short prefix, a tail would excuse readers that are copies
_LIKE_A_COPY = 1 / 2  # of the text; one that is hardly longer than a tail can be repeated whole within it
_MOST_FOREIGN = 0.1  # of a run's tokens, for it to have read the same text
_FEWEST_IN_COMMON = 0.005  # of the smaller of two texts
_QUOTED, _WITNESSES = 8, 3


@dataclass(eq=False)
class Tokens:
    """What all the runs of one pipeline are held against."""

    baseline: Trace
    expected: Reading  # the baseline's first epoch
    source: Text | None

    @cached_property
    def k(self) -> int:
        return run_length_for(self.expected.text if self.source is None else self.source, self.expected.width)

    @cached_property
    def _pass_length(self) -> int | None:
        is_one_reader = len(self.expected.by_reader) == 1
        return first_pass(self.expected.text, self.k) if is_one_reader and not self.expected.complete else None

    @cached_property
    def reference(self) -> Text:
        if self.source is not None:
            return self.source
        return self.expected.text.first(self._pass_length or len(self.expected.text))

    @property
    def knows_all_the_text(self) -> bool:
        return self.source is not None or self.expected.complete or self._pass_length is not None

    def reading(self, trace: Trace, epoch: int) -> Reading | None:
        return Reading.of(trace, epoch, like=self.expected)

    def align(self, reading: Reading) -> Alignment:
        return Alignment(self.reference, reading.text, self.k)

    @cached_property
    def own_repeats(self) -> int:
        """An overlap that the smallest run has too is meant, like that of a sliding window."""
        return 0 if self.source is None or not self.expected.complete else size_of(self.align(self.expected).repeats())

    @cached_property
    def is_drawn(self) -> bool:
        """Tell whether the next epoch has other text, as from drawing. A lossy packer repeats none, and keeps most."""
        following = self.reading(self.baseline, 1) if len(self.baseline.epochs) > 1 and self.expected.complete else None
        if not following or not following.complete:
            return False
        new = size_of(spans(Alignment(self.expected.text, following.text, self.k).foreign, 2 * self.k))
        if new <= max(self.expected.tail, _NOISE * len(following.text)):
            return False
        # What the data itself holds twice comes twice in both epochs. What is drawn comes as often as chance has it.
        unmatched, uneven = differences_in_counts(self.expected.text, following.text, self.k)
        return 3 * new > len(following.text) or 4 * uneven > unmatched

    def allowance(self, reading: Reading, policy: str, *lenient: str) -> int:
        """Return how many tokens may be repeated or lost. The `lenient` policies allow a tail."""
        return (reading.tail if policy in lenient else 2 * self.k) + int(_NOISE * len(self.reference))

    def place(self, token: int) -> str:
        row = self.reference.row_at(token)
        offset = token - self.reference.starts[row]
        if self.source is None:
            return f"token {offset} of row {row} in the smallest run"
        return f"token {offset} of " + (
            f"document {row} in the source" if len(self.source.lengths) > 1 else "the source"
        )


def quote(text: Text, span: Span) -> str:
    shown = ", ".join(map(str, text.tokens[span.start : min(span.end, span.start + _QUOTED)].tolist()))
    return f"{counted(span.size, 'token')} [{shown}{', ...' if span.size > _QUOTED else ''}]"


def longest(found: list[Span]) -> list[Span]:
    return sorted(found, key=lambda span: -span.size)[:_WITNESSES]


def _repeated_spans(text: Text, k: int) -> list[Span]:
    return spans(covered(is_again(first_occurrences(text, k)), k), 2 * k)


# When tokens are the unit


class Unit(NamedTuple):
    tokens: Tokens | None  # if they are judged
    has_rows: bool  # rows are judged too, since the runs do not each cut the text anew


def unit_of(evidence: Evidence) -> Unit:
    def decide() -> Unit:
        if tokens is None:
            return Unit(None, has_rows=True)
        if (rows := _new_rows(evidence, tokens)) is None:
            return Unit(None if tokens.source is None else tokens, has_rows=True)
        return Unit(tokens, has_rows=tokens.source is None and not _is_cut_anew(tokens, rows))

    tokens = _tokens_of(evidence)
    return evidence.remember(("unit", tokens, *evidence.comparable), decide)


def _tokens_of(evidence: Evidence) -> Tokens | None:
    """Return None unless the baseline delivers text."""
    baseline, source = evidence.baseline, next((each for _, each in evidence.events(Source, evidence.traces)), None)

    def find() -> Tokens | None:
        if not baseline.epochs or not (expected := Reading.of(baseline, 0)):
            return None
        text = source.text.without(expected.padding) if source and source.text else None
        if source and text and source.is_flat and len(distinct(text.tokens)) == len(text) == source.rows.count:
            is_of_ids = Alignment(text, expected.text, 1).foreign.mean() > 1 / 2 or evidence.identity.is_exact
            text = None if is_of_ids else text
        tokens = Tokens(baseline, expected, text)
        if text is not None and tokens.align(expected).foreign.mean() > 1 - _FEWEST_ALIGNED:
            start = quote(expected.text, Span(0, _QUOTED))
            raise UsageError(
                f"source: its tokens do not match the data, whose first row has {start}; "
                "give the documents after tokenizing, as the pipeline reads them"
            )
        return tokens

    return evidence.remember(("tokens", baseline, id(source)), find)


def is_named_by_its_text(evidence: Evidence) -> bool:
    """Tell whether nothing but its tokens tells one row from another."""
    identity, path = evidence.identity, next((each.text_field for each in evidence.baseline.passes if each.text), "")
    is_in_the_name = not identity.fields or any(name.startswith(path) for name in identity.fields)
    return not identity.is_exact and (is_in_the_name or identity.view is View.BATCHES)


def _new_rows(evidence: Evidence, tokens: Tokens) -> Text | None:
    """Return rows that some run has and the baseline lacks, if there are too many for rows to name the data."""
    if evidence.identity.reliable and not is_named_by_its_text(evidence):
        return None
    known = distinct(tokens.expected.row_names)

    def find(trace: Trace) -> Text | None:
        for reading in filter(None, (tokens.reading(trace, epoch) for epoch in range(len(trace.epochs)))):
            # Rows of nothing but padding fill up a short share, and are no samples.
            is_new = ~among(reading.row_names, known) | (reading.text.lengths == 0)
            if is_new.sum() >= min(tokens.expected.batch * len(tokens.expected.by_reader) + 1, len(is_new) / 2) > 0:
                return reading.text.rows(is_new)
        return None

    runs = [trace for trace in evidence.comparable if evidence.is_alike(trace)]
    by_run = [evidence.remember(("new rows", tokens, trace), partial(find, trace)) for trace in runs]
    found = [rows for rows in by_run if rows is not None]
    return Text.joined(found[:_WITNESSES]) if found else None


def _is_cut_anew(tokens: Tokens, rows: Text) -> bool:
    """Tell whether new rows hold the baseline's text, rather than other samples or noise."""
    first_pass_text = tokens.expected.text.first(len(tokens.reference))
    shared = size_of(Alignment(first_pass_text, rows, tokens.k).shared_with_rare_text())
    return shared >= _FEWEST_ALIGNED * len(rows)


# Judging


def judge(tokens: Tokens, trace: Trace, policy: str) -> Statements:
    for epoch in range(len(trace.epochs)):
        if not (reading := tokens.reading(trace, epoch)):
            yield from (Unchecked(name, "some run has no field of tokens") for name in (_OVERLAP, _MISSING))
            return
        run = _Run(tokens, trace, epoch, reading, policy)
        if policy == "any" or (policy == "auto" and (tokens.is_drawn or are_drawn(tokens.baseline))):
            yield from (each for each in run.compare_readers() if isinstance(each, Fact))
            if policy != "any":
                yield Unchecked(_MISSING, _DRAWN)
        elif not tokens.knows_all_the_text:
            yield from (*run.compare_readers(), Unchecked(_MISSING, _UNREAD))
        elif reading.complete and not run.counts_its_steps:
            yield from run.judge_epoch()
            continue
        else:
            yield from run.judge_first_pass()
        return


@dataclass
class _Run:
    tokens: Tokens
    trace: Trace
    epoch: int
    reading: Reading
    policy: str

    @property
    def counts_its_steps(self) -> bool:
        """A loop that takes as many steps on each of several ranks may go through its text more than once."""
        expected, observed = self.tokens.baseline.data_passes(0), self.trace.data_passes(self.epoch)
        return len(observed) > len(expected) and {each.read for each in (*expected, *observed)} == {expected[0].read}

    def _fact(self, name: str, message: str, witness: list[str]) -> Fact:
        fix = _CARRY_OVER if name == _MISSING and self.trace is self.tokens.baseline else ""
        return Fact(name, message, [self.trace, self.tokens.baseline], witness, fix=fix)

    def judge_epoch(self) -> Statements:
        tokens, reading, alignment = self.tokens, self.reading, self.tokens.align(self.reading)
        if alignment.distinct_share < _FEWEST_DISTINCT:
            yield from (Unchecked(name, _REPETITIVE) for name in (_OVERLAP, _MISSING))
            return
        size, lost = len(tokens.reference), alignment.lost
        is_lossy = lost > tokens.allowance(reading, self.policy, "auto", "dropped")
        if alignment.anchored_share < _FEWEST_ANCHORS or tokens.own_repeats > _MOST_NATURAL * size:
            if not is_lossy and self._is_far_more_of_the_same(alignment):
                amounts = f"{len(reading.text)} tokens, and the smallest run {len(tokens.expected.text)}"
                message = f"Epoch {self.epoch} delivers {amounts} of the same text."
                yield self._fact(_OVERLAP, message, self._repeats(reading, alignment, alignment.repeats()))
            else:
                yield from self.compare_readers()
        elif self._are_too_many(alignment, repeats := alignment.repeats()):
            gaps = f", and {lost} never come" if is_lossy else ""
            message = f"The text has {size} tokens. In epoch {self.epoch}, {size_of(repeats)} are repeated{gaps}."
            yield self._fact(_OVERLAP, message, self._repeats(reading, alignment, repeats))
        elif size_of(repeats) > tokens.own_repeats + _LIKE_A_COPY * size:
            yield Unchecked(_OVERLAP, _TOO_LITTLE)
        if is_lossy:
            message = f"Epoch {self.epoch} never delivers {lost} of the {size} tokens."
            yield self._fact(_MISSING, message, self._gaps(alignment))
        elif size_of(spans(alignment.foreign, 4 * tokens.k)) > reading.tail + _NOISE * size and tokens.source is None:
            yield Unchecked(_MISSING, _OTHER_TEXT)

    def _is_far_more_of_the_same(self, alignment: Alignment) -> bool:
        """Where windows slide, repeats are meant. Yet the same text should still make about as many windows."""
        expected = self.tokens.expected
        is_far_more = len(self.reading.text) > (1 + _MOST_SURPLUS) * len(expected.text) + self.reading.tail
        return expected.complete and is_far_more and bool(alignment.foreign.mean() < _MOST_FOREIGN)

    def _are_too_many(self, alignment: Alignment, repeats: list[Span]) -> bool:
        tokens, reading = self.tokens, self.reading
        if size_of(repeats) > tokens.own_repeats + tokens.allowance(reading, self.policy, "auto", "padded"):
            return True
        # A document that pads the epoch may begin and end within rows, once for each reader.
        ends = 2 * len(reading.by_reader) * reading.width
        return size_of(alignment.scattered(repeats)) > tokens.own_repeats + ends + _NOISE * len(tokens.reference)

    def judge_first_pass(self) -> Statements:
        tokens, reading = self.tokens, self.reading
        fair = int(_FAIR_SHARE * len(tokens.reference) / len(reading.by_reader))
        window = reading.first(fair)
        alignment = tokens.align(window)
        if alignment.distinct_share < _FEWEST_DISTINCT:
            yield from (Unchecked(name, _REPETITIVE) for name in (_OVERLAP, _MISSING))
            return
        repeats = alignment.repeats(window.borders)
        allowed = min(tokens.allowance(reading, "auto", "auto"), int(_MOST_SLACK * len(window.text)))
        # Sliding windows that are dealt out in turn share text that the source has only once.
        if tokens.source is not None and size_of(tokens.align(tokens.expected.first(fair)).repeats()) > allowed:
            yield from self.compare_readers()
        elif size_of(repeats) > allowed:
            message = f"Within the first pass, {size_of(repeats)} of {len(window.text)} tokens are repeated."
            yield self._fact(_OVERLAP, message, self._repeats(window, alignment, repeats))
            return
        elif alignment.anchored_share < _FEWEST_ANCHORS or min(map(len, reading.by_reader.values())) < fair:
            yield from self.compare_readers()
        yield from self._lost_in_the_first_pass()

    def _lost_in_the_first_pass(self) -> Statements:
        tokens, reading = self.tokens, self.reading
        passes = [first_pass(text, tokens.k) or 0 for text in reading.by_reader.values()]
        # A shuffle buffer holds some of a pass back, so a reader's pass counts as somewhat longer.
        alignment = tokens.align(
            reading.first([int(each / _FAIR_SHARE) for each in passes]) if all(passes) else reading
        )
        if alignment.lost <= tokens.allowance(reading, self.policy, "auto", "dropped"):
            if size_of(spans(alignment.unmatched, 4 * tokens.k)) > reading.tail + _NOISE * len(tokens.reference):
                yield Unchecked(_MISSING, _UNREAD)  # Text that the reference lacks has made up for what was not read.
        elif all(passes):
            size = len(tokens.reference)
            message = f"Every reader has begun again, and {alignment.lost} of {size} tokens have not been delivered."
            yield self._fact(_MISSING, message, self._gaps(alignment))
        else:
            yield Unchecked(_MISSING, _UNREAD)

    def compare_readers(self) -> Iterator[Statement]:
        """Hold what the readers share against what the baseline repeats in as many tokens."""
        expected, k, readers = self.tokens.expected, self.tokens.k, len(self.reading.by_reader)
        length = min(len(expected.text), len(self.reading.text))
        window = self.reading.first(length // readers)
        firsts = first_occurrences(window.text, k)
        own_start = window.borders[np.searchsorted(window.borders, np.arange(len(firsts)), side="right") - 1]
        shared = spans(covered(is_again(firsts) & (firsts < own_start), k), 2 * k)
        natural = _repeated_spans(expected.first(length // len(expected.by_reader)).text, k)
        # The tokens of one span come or go together, so they are counted in pieces as long as a row or a usual span.
        piece = max(window.width, size_of(natural) / max(1, len(natural)))
        hits, by_nature = int(size_of(shared) / piece), int(np.ceil(size_of(natural) / piece))
        slack = min(window.tail, _MOST_SLACK * len(window.text))
        if chance.too_many(hits, hits + by_nature, 1 / 2):
            message = f"Within the first pass, {size_of(shared)} of {len(window.text)} tokens are repeated."
            pairs = [(span, int(firsts[span.start])) for span in longest(shared)]
            witness = [
                f"{quote(window.text, span)} came from {window.reader_at(first)} and {window.reader_at(span.start)}"
                for span, first in pairs
            ]
            yield self._fact(_OVERLAP, message, witness)
        elif size_of(natural) > _MOST_NATURAL * length and size_of(shared) > window.tail:
            yield Unchecked(_OVERLAP, _REPETITIVE)
        elif size_of(shared) > size_of(natural) + slack:  # It is suspect, but not yet beyond chance.
            yield Unchecked(_OVERLAP, _TOO_LITTLE)
        elif readers > 1 and not self._deal_out_the_baseline(window):
            yield Unchecked(_OVERLAP, _UNREAD)

    def _deal_out_the_baseline(self, window: Reading) -> bool:
        """Readers that are far apart in a long text could meet later on."""
        foreign = Alignment(self.tokens.expected.text, window.text, self.tokens.k).foreign
        return all(2 * own.sum() <= len(own) for own in np.split(foreign, window.borders[1:-1]))

    def _repeats(self, reading: Reading, alignment: Alignment, repeats: list[Span]) -> list[str]:
        lines = []
        for span in longest(repeats):
            place = int(alignment.places[span.start])
            first, second = reading.reader_at(int(alignment.earliest[place])), reading.reader_at(span.start)
            who = f"twice from {first}" if first == second else f"from {first} and {second}"
            lines.append(f"{quote(reading.text, span)}, at {self.tokens.place(place)}, came {who}")
        return lines

    def _gaps(self, alignment: Alignment) -> list[str]:
        reference = self.tokens.reference
        found = longest(spans(alignment.unmatched))
        return [f"never delivered: {quote(reference, span)}, at {self.tokens.place(span.start)}" for span in found]


# Other comparisons


def change_after_a_resume(unbroken: Reading, resumed: Reading) -> tuple[int, int]:
    """Return how many tokens were lost and how many repeated."""
    k = run_length_for(unbroken.text, unbroken.width)
    if unbroken.complete and resumed.complete:
        alignment = Alignment(unbroken.text, resumed.text, k)
        return alignment.lost, size_of(alignment.repeats())
    length = min(first_pass(unbroken.text, k) or len(unbroken.text), len(resumed.text))
    gaps = spans(Alignment(unbroken.text.first(length), resumed.text.first(length), k).unmatched, k)
    lost = size_of([span for span in gaps if span.end < length])  # It may not have got to the last ones.
    return lost, size_of(Alignment(unbroken.text.first(length), resumed.text.first(length - lost), k).repeats())


def in_common(first: Reading, second: Reading) -> tuple[list[Span], bool]:
    """Return the spans of the second text that the first has too, and whether they are more than stock phrases."""
    k = run_length_for(first.text, min(first.width, second.width))
    found = Alignment(first.text, second.text, k).shared_with_rare_text()
    long = [span for span in found if span.size >= min(6 * k, second.width // 2)]
    return found, size_of(long) > _FEWEST_IN_COMMON * min(len(first.text), len(second.text))
