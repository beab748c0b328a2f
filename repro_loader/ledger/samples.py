"""Samples as the unit. Their identity names them, and data may hold equal ones, so the names are a multiset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from repro_loader.history.passes import Pass, View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, Column, concatenated
from repro_loader.ledger import chance
from repro_loader.ledger.account import NONE, UNKNOWN, UNREAD, Account, Basis, Bounds, Entry
from repro_loader.ledger.diff import Diff, Tally, among, diff, distinct, pass_length, repeats_in, until_repeat
from repro_loader.ledger.identity import FEWEST_IDS, Identity, is_telling
from repro_loader.ledger.table import Reader, Table
from repro_loader.wording import listed

_COMPARED_FOR_COPIES = 64  # samples at the start of each reader's share
_MOST_PASSES = 8  # that are looked at to tell passes from draws
_WITNESSES, _NAMED = 3, 8
_OTHER_SAMPLES = "with more ranks or workers come other samples than in the smallest scenario"


@dataclass(eq=False)
class Samples(Entry):
    identity: Identity
    table: Table
    closed: bool
    chosen: dict[Reader, Column] | None = None  # the rows of the table that count, unless all do
    size: int | None = None  # how many samples the data has, where more is known than these

    @classmethod
    def of(
        cls, identity: Identity, trace: Trace, epoch: int, passes: Sequence[Pass] = (), *, listed: bool = False
    ) -> Samples:
        """With `listed`, a sampler's list of a whole epoch takes the place of the part that was read."""
        table = Table.of(trace, epoch, identity.view, listed=listed and identity.is_exact, passes=passes)
        return cls(identity, table, table.complete)

    @classmethod
    def by_epoch(cls, identity: Identity, trace: Trace, *, listed: bool = False) -> list[Samples]:
        return [cls.of(identity, trace, epoch, listed=listed) for epoch in range(len(trace.epochs))]

    @cached_property
    def names(self) -> Column:
        """One for each row of the table."""
        return self.identity.names(self.table)

    @cached_property
    def rows_by_reader(self) -> dict[Reader, Column]:
        return self.chosen or {reader: rows for reader, rows in self.table.by_reader().items() if len(rows)}

    @cached_property
    def shares(self) -> list[Column]:
        return [self.names[rows] for rows in self.rows_by_reader.values()]

    @cached_property
    def units(self) -> Column:
        """The names that count. Where names are not reliable, all samples have the same one."""
        names = concatenated(self.shares) if self.chosen else self.names
        return names if self.identity.reliable else np.zeros(len(names), np.uint8)

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.rows_by_reader.values()))

    def __len__(self) -> int:
        return sum(self.sizes) if self.chosen else len(self.table)

    @property
    def tail(self) -> int:
        return self.table.tail

    @cached_property
    def own_repeats(self) -> int:
        return sum(map(repeats_in, self.shares)) if self.repeats else 0

    @cached_property
    def tally(self) -> Tally:
        return Tally.of(self.units)

    @property
    def repeats(self) -> int:
        return len(self.units) - len(self.tally.names)

    @property
    def dataset_size(self) -> int | None:
        """The length of the dataset that the names are indices into. It is None where each rank may have its own."""
        loaders = self.table.loaders
        if self.identity.fields != (INDEX,) or not loaders:
            return None
        is_a_ranks_own = len(self.table.passes) > 1 and any(each.size != sum(each.parts) for each in loaders)
        return None if is_a_ranks_own else loaders[0].size

    def first(self, counts: Sequence[int], *, closed: bool = False) -> Samples:
        pairs = zip(self.rows_by_reader.items(), counts, strict=True)
        return Samples(self.identity, self.table, closed, {reader: rows[:count] for (reader, rows), count in pairs})

    def each_once(self) -> Samples:
        """Return these samples, closed, without their repeats."""
        if not self.repeats:
            return Samples(self.identity, self.table, True, self.chosen)
        firsts = np.sort(np.unique(self.names, return_index=True)[1])
        return Samples(self.identity, self.table, True, {next(iter(self.rows_by_reader)): firsts})

    # Counting

    def against(self, due: Samples) -> Account:
        change, size = Diff(due.units, self.units, due.tally, self.tally), due.size or len(due)
        # What the other run dropped from its last batch may turn up here, and may equal another sample.
        dropped = due.tail - 1 if due.table.may_have_dropped else 0
        repeated = max(0, len(change.repeated) - (dropped if due.repeats else 0))
        lost = max(0, size - len(self) + repeated)  # A sample that was not expected makes up for one that is lost.
        account = Account(
            size,
            Bounds(lost, max(lost, len(change.lost) - dropped), _OTHER_SAMPLES),
            Bounds.exactly(repeated),
            gaps=partial(self._gaps, due),
            noun="batch" if self.identity.view is View.BATCHES and self.identity.doubt else "sample",
            repeats=lambda: self.holders(change.repeated) if self.identity.reliable else self._gaps(due),
        )
        return account.left_open(self.identity.doubt) if self.identity.doubt else account

    def beside(self, usual: Samples) -> Account:
        each = min(len(usual), len(self)) // max(1, len(self.shares))
        window = self.first([each] * len(self.shares))
        names = concatenated(window.shares)
        shared, natural = repeats_in(names) - sum(map(repeats_in, window.shares)), repeats_in(usual.names)
        # Readers that are far apart in a long stream could meet later on.
        is_dealt_out = all(2 * among(share, usual.names).sum() >= len(share) for share in window.shares)
        repeated = NONE if is_dealt_out and shared <= natural else UNKNOWN
        if chance.too_many(shared, shared + natural, 1 / 2):
            repeated = Bounds.exactly(shared)
        elif self.identity.doubt:
            repeated = repeated.left_open(self.identity.doubt)
        witness = partial(window.holders, diff(names[:0], names).repeated)
        return Account(len(names), UNKNOWN, repeated, repeats=witness, basis=Basis.READERS)

    @cached_property
    def with_equal_starts(self) -> tuple[Reader, Reader, Column] | None:
        """Two readers that begin with the very same samples, and those."""
        seen: dict[bytes, Reader] = {}
        for reader, rows in self.rows_by_reader.items():
            start = self.names[rows[:_COMPARED_FOR_COPIES]]
            if (twin := seen.setdefault(start.tobytes(), reader)) != reader:
                return twin, reader, start
        return None

    def twins(self, usual: Samples) -> tuple[Reader, Reader] | None:
        """Return such readers if neither chance nor copies in the data explain them."""
        if not self.with_equal_starts:
            return None
        (one, other, start), known = self.with_equal_starts, Tally.of(usual.names)
        are_telling = self.identity.is_exact or len(known.names) >= FEWEST_IDS or is_telling(usual.names)
        collision = float(((known.counts / max(1, known.counts.sum())) ** 2).sum())
        is_beyond_chance = chance.too_many(len(start), len(start), collision, occasions=math.comb(len(self.sizes), 2))
        return (one, other) if are_telling and is_beyond_chance and not usual._begins_with_two_of(start) else None

    def _begins_with_two_of(self, names: Column) -> bool:
        """Data that holds each sample twice in a row is rightly dealt out to two readers alike."""
        half = distinct(names[: min(len(names), len(self.names) // 2) // 2])
        start = self.names[: 2 * len(names)]
        return 4 * len(half) >= min(len(names), len(start) // 2) and bool((Tally.of(start).count_of(half) > 1).all())

    def going_on_from(self, unbroken: Samples) -> Account:
        expected, observed = (each.names[np.argsort(each.table.steps(), kind="stable")] for each in (unbroken, self))
        change = diff(expected, observed)
        known = observed[: int(np.argmin(np.append(among(observed, expected), False)))]
        order = np.argsort(expected, kind="stable")
        places = order[np.searchsorted(expected[order], known)]
        keeps_the_order = (np.maximum.accumulate(places) - places < self.tail + unbroken.tail).all()
        passed = expected[: places.max(initial=0) if keeps_the_order and self.identity.reliable else 0]
        lost = diff(passed, observed).lost
        return Account(
            len(unbroken),
            Bounds(len(lost), math.inf, UNREAD),
            Bounds(len(change.repeated), math.inf, UNREAD),
            gaps=partial(unbroken.never_delivered, lost),
            repeats=partial(self.holders, change.repeated),
        )

    # Passes

    def own_passes(self) -> list[int] | None:
        lengths = list(map(pass_length, self.shares))
        return list(filter(None, lengths)) if self.identity.reliable and all(lengths) else None

    def has_every_reader_begun_again(self) -> bool:
        return self.identity.reliable and all(map(repeats_in, self.shares))

    def one_pass(self) -> Samples | None:
        """Draws with replacement repeat a sample early. Passes do so only at their ends."""
        if not self.identity.reliable or self.own_repeats < self.tail:
            return None
        if not self.identity.is_exact and len(self.tally.names) >= FEWEST_IDS and (lengths := self.own_passes()):
            passes = self.first(lengths, closed=True)
            return passes if passes.own_repeats else self.each_once()  # Only one reader's repeats can be copies.
        log_chance = 0.0
        for share in self.shares:
            population = len(distinct(share))
            for _ in range(_MOST_PASSES):
                length = until_repeat(share[: population + 1])
                if length < len(share) and length <= population - min(self.tail, population / 2):
                    break
                log_chance, share = log_chance + chance.log_chance_of_no_repeat(length, population), share[length:]
        return self.each_once() if chance.is_too_rare(log_chance) else None

    def departs_from(self, other: Samples) -> bool:
        change = diff(other.units, self.units)
        is_counted_whole = not (self.identity.reliable or other.table.may_have_dropped)
        return max(change.surplus, len(change.lost)) >= (1 if is_counted_whole else other.tail)

    def includes(self, other: Samples) -> bool:
        return self.identity.reliable and len(diff(other.units, self.units).lost) < min(self.tail, len(other) / 4)

    # Witnesses

    def label(self, name: int) -> str:
        if self.identity.fields == (INDEX,):
            return str(name)
        rows = np.flatnonzero(self.names == name).tolist()
        readable = [row for row in rows[:_NAMED] if row in self.table.rows.shown] or rows
        return self.identity.label(self.table, readable[0]) if readable else str(name)

    def lost_by(self, observed: Samples) -> Column:
        """Return the names of those of these samples that `observed` lacks."""
        if self.size and self.size == sum(self.table.loaders[0].parts):
            return diff(np.arange(self.size, dtype=np.uint32), observed.units).lost
        return distinct(diff(self.units, observed.units).lost)

    def _gaps(self, due: Samples) -> list[str]:
        if self.identity.reliable:
            return due.never_delivered(due.lost_by(self))
        return [listed(f"{reader} gave {len(rows)}" for reader, rows in self.table.by_reader().items())]

    def never_delivered(self, lost: Column) -> list[str]:
        """Name a few of these samples. Digests have no order of their own, so they come in that of this entry."""
        first = lost if self.identity.is_exact else self.names[among(self.names, lost)]
        named = list(dict.fromkeys(first[: _NAMED**2].tolist()))[:_NAMED]
        more = f" and {len(lost) - len(named)} more" if len(lost) > len(named) else ""
        return [f"never delivered: {', '.join(map(self.label, named))}{more}"] if named else []

    def holders(self, repeated: Column) -> list[str]:
        """Say who delivered a few of the samples, the earliest first."""
        earliest = self.names[among(self.names, repeated)][: _WITNESSES * _NAMED].tolist()
        return [
            f"sample {self.label(name)} came from {listed(map(self.table.origin, self._deliveries(name)), 3)}"
            for name in list(dict.fromkeys(earliest))[:_WITNESSES]
        ]

    def _deliveries(self, name: int) -> list[int]:
        """In an endless stream every reader repeats itself, which says nothing, so several readers count once each."""
        rows = [own[self.names[own] == name] for own in self.rows_by_reader.values()]
        held = [each for each in rows if len(each)]
        chosen = held[0] if len(held) == 1 else np.array([each[0] for each in held])
        return [int(row) for row in chosen[:_COMPARED_FOR_COPIES]]
