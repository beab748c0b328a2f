"""A table of tokens that a model was given, with what has been found out about it in one step."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from repro_loader.history.lessons import NO_TARGET, UNKNOWN, Lesson, Reach
from repro_loader.history.values.rows import Column
from repro_loader.ledger.lessons import restarts_in, shift_of
from repro_loader.recording.supervision.attention import ends_of, inputs_behind
from repro_loader.recording.supervision.tensors import (
    has_values,
    table_of,
)

STRIDE = 1 << 32  # A place's number is that of its table times this, plus its place in the table.


@dataclass(eq=False)
class Table:
    """Whole numbers that were looked up in an embedding."""

    number: int
    tokens: Column
    size: int  # of the embedding
    embedded: Tensor
    companions: list[Column]
    site: str
    heads: list[Column] = field(default_factory=list)
    reach: Reach | None = None  # by row, even where the tokens have time on their first axis
    learns: Column | None = None  # for each place, whether a gradient came back to it
    scores: tuple[Tensor, Tensor] | None = None  # one score for each of some places, and those places
    was_picked: bool = False
    asks_for_the_next: bool = False
    is_moved: bool = False  # the model may shift its embeddings by itself

    @functools.cached_property
    def is_a_count(self) -> bool:
        is_one = any(restarts_in(each) is not None for each in (self.tokens, self.tokens.T))
        return is_one or len(np.unique(self.tokens)) <= 2

    @property
    def places(self) -> Tensor:
        return (self.number * STRIDE + torch.arange(self.tokens.size, device="cpu")).view(*self.tokens.shape, 1)

    def fits(self, width: int) -> bool:
        """A head may lack a few special tokens, or be rounded up."""
        return abs(width - self.size) <= max(2, self.size // 16)

    def spread(self, places: Tensor, values: Tensor, fill: int = NO_TARGET) -> Column:
        table = np.full(self.tokens.size, fill)
        table[table_of(places).ravel() % STRIDE] = table_of(values).ravel()
        return table.reshape(self.tokens.shape)

    def add_targets(self, targets: Column) -> None:
        """A loss may come in parts. Those that meet at some position belong to different heads."""
        for head in self.heads:
            if ((head == targets) | (head == NO_TARGET) | (targets == NO_TARGET)).all():
                return np.copyto(head, targets, where=targets != NO_TARGET)
        return self.heads.append(targets)

    def add_learning(self, flags: Column) -> None:
        self.learns = flags if self.learns is None else self.learns | flags


def reach_by_gradient(table: Table) -> Reach | None:
    """Ask for one late position. Its token differs from those around it, so it is no padding and nor is the next."""
    if not table.scores or not has_values(table.scores[0]) or not table.embedded.requires_grad:
        return None
    scores, places = table.scores[0].flatten(), table_of(table.scores[1]).ravel() % STRIDE
    tokens, width = table.tokens, table.tokens.shape[1]
    is_inner = np.pad((tokens[:, 1:-2] != tokens[:, 2:-1]) & (tokens[:, 2:-1] != tokens[:, 3:]), ((0, 0), (1, 2)))
    if width < 4 or not len(inner := np.flatnonzero(is_inner.ravel()[places])):
        return None
    chosen = inner[np.argsort(places[inner] % width + places[inner] // width)[3 * len(inner) // 4]]
    if (seen := inputs_behind(scores[chosen], table.embedded)) is None:
        return None
    row, column = divmod(int(places[chosen]), width)
    if seen[:, column].sum() > seen[row].sum():
        seen, row, column = seen.T, column, row
    reach = Reach(np.full(seen.shape, UNKNOWN), np.full(seen.shape, UNKNOWN))
    reach.first[row, column], reach.last[row, column] = ends_of(seen[row])
    return reach


def lesson_of(table: Table) -> Lesson:
    is_time_first = bool(table.reach and table.reach.first.shape != table.tokens.shape) or (
        not table.asks_for_the_next and any(shift_of([(table.tokens.T, head.T)]) in (1, 2) for head in table.heads)
    )

    def by_row(each: Column) -> Column:
        return each.T if is_time_first else each

    def stored(each: Column) -> Column:
        return by_row(each).astype(np.int32).ravel()

    fits = table.reach and table.reach.first.shape == by_row(table.tokens).shape
    return Lesson(
        by_row(table.tokens).shape[1],
        stored(table.tokens),
        list(map(stored, table.heads)),
        list(map(stored, table.companions)),
        Reach(*(each.astype(np.int32).ravel() for each in table.reach)) if table.reach and fits else None,
        [] if table.learns is None else np.flatnonzero(by_row(table.learns).any(axis=1)).tolist(),
        site=table.site,
    )
