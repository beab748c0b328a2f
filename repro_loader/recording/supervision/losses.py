"""Read one training step: the tokens that are embedded, and the target that the loss gives each of them.

A loss picks one score for each position, so its operands name the targets, and the gradient of its result tells which
count. Neither needs the model's values. Where no such call is made, the gradient of the scores shows the targets.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro_loader.history.lessons import NO_TARGET, NO_TOKEN, UNKNOWN, Lesson, Reach
from repro_loader.history.values.rows import Column
from repro_loader.ledger.lessons import restarts_in, shift_of
from repro_loader.recording.models.hollow import Hollow
from repro_loader.recording.supervision.attention import Attention, ends_of
from repro_loader.recording.supervision.tables import STRIDE, Table, lesson_of, reach_by_gradient
from repro_loader.recording.supervision.tensors import (
    PRODUCTS,
    Call,
    Origins,
    Places,
    has_values,
    is_whole,
    nodes_behind,
    table_of,
    tensors_in,
)

_MOST_TABLES = 32
_DOMINANT = 0.4  # of a gradient's absolute sum; the target of a plain cross-entropy has half
_CONTRASTS = {"exp", "relu", "clamp", "clip", "clamp_min", "minimum", "maximum", "sigmoid", "log_sigmoid", "softplus"}
_JOINS, _MOVES = ("cat", "concat", "concatenate"), ("pad", "roll", "setitem")


class Step:
    """All that happens between two backward passes."""

    def __init__(self, origins: Origins, guarded: Callable[[Callable[[], Any]], Any]) -> None:
        """`guarded` makes a call whose failure must not be the script's."""
        self._origins, self._guarded = origins, guarded
        self._places, self._attention = Places(), Attention()
        self.tables: deque[Table] = deque(maxlen=_MOST_TABLES)
        self.given: list[Tensor] = []  # to the model's latest call
        self._count = 0
        self._picks: list[Any] = []  # their nodes in the graph
        self._has_scored = self._is_rewarded = self._is_asking = self._may_learn_otherwise = False

    def note(self, call: Call, result: Any) -> None:
        if call.name == "embedding":
            self._note_lookup(call, result)
        if not self.tables:
            return
        if unseen := [each for each in self.tables if not each.reach]:
            self._note_attention(call, result, unseen)
        self._places.note(call, result, self._count)
        if not isinstance(result, Tensor) or not result.requires_grad:
            return
        if call.name in ("cross_entropy", "nll_loss") and is_whole(call.args[1]) and call.args[0].ndim > 1:
            self._note_cross_entropy(call, result)
        elif call.name in ("gather", "take_along_dim"):
            self._note_gather(call, result)
        elif call.name in PRODUCTS and result.ndim > 1 and self._is_a_vocabulary(result.shape[-1]):
            self._note_scores(result)
        elif call.name in _CONTRASTS and self._picks and 0 < result.ndim <= 2:
            self._is_rewarded = True

    # The model

    def _note_lookup(self, call: Call, embedded: Tensor) -> None:
        ids, weight = call.args[:2]
        if is_whole(ids) and ids.ndim == 2 and len(ids) and ids.shape[1] > 1:
            self._add_table(table_of(ids), len(weight), embedded, self._origins.of(ids), ids)

    def _add_table(self, tokens: Column, size: int, embedded: Tensor, site: str, ids: Tensor | None = None) -> None:
        self._count += 1
        beside = [each for each in self.given if each is not ids and _is_beside(each, tokens.shape)]
        companions = [table_of(each).reshape(tokens.shape) for each in beside]
        self.tables.append(table := Table(self._count, tokens, size, embedded, companions, site))
        self._on_gradient(embedded, lambda gradient: _note_learning(table, gradient))

    def _note_joining(self, call: Call, joined: Tensor) -> None:
        """A model may put a picture or a start vector before its embeddings. That makes a new table, with gaps."""
        axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % 3
        if axis == 2:
            return
        numbers = np.concatenate([self._numbers_of(each) for each in call.operands if each.ndim == 3], axis)
        tokens, sources = np.full(numbers.shape, NO_TOKEN), []
        for table in self.tables:
            if (is_own := numbers // STRIDE == table.number).any():
                tokens[is_own] = table.tokens.ravel()[numbers[is_own] % STRIDE]
                sources.append(table)
        if sources:
            self._add_table(tokens, sources[-1].size, joined, sources[-1].site)

    def _numbers_of(self, part: Tensor) -> Column:
        own = next((each.places for each in self.tables if each.embedded is part), None)
        places = self._places_of(part, 0) if own is None else own
        if places is None or places.shape != (*part.shape[:2], 1):
            return np.full(part.shape[:2], NO_TOKEN)
        return table_of(places)[..., 0]

    def _note_attention(self, call: Call, result: Any, unseen: list[Table]) -> None:
        """The first attention after a lookup is over its tokens. A later one may be over an encoder's."""
        made = call.args[0] if call.name == "setitem" else result
        if call.name in (*_JOINS, *_MOVES) and made.ndim == 3 and made.is_floating_point():
            if call.name in _JOINS:
                self._note_joining(call, made)
            for table in unseen if call.name in _MOVES else ():
                table.is_moved |= sorted(made.shape[:2]) == sorted(table.tokens.shape)
        if found := self._attention.visible_in(call, result):
            stacked, visible = found
            length = visible.shape[-1]
            for table in unseen:
                if length in table.tokens.shape and not stacked % (rows := table.tokens.size // length):
                    by_row = visible.reshape(rows, -1, length, length).any(1) if len(visible) > 1 else visible
                    table.reach = Reach(*(table_of(each.expand(rows, length)) for each in ends_of(by_row)))

    def _is_a_vocabulary(self, width: int) -> bool:
        return any(each.fits(width) and not each.is_a_count for each in self.tables)

    def _places_of(self, vectors: Tensor, width: int) -> Tensor | None:
        def numbered(tensor: Tensor, moment: int) -> Tensor | None:
            tables = [each for each in self.tables if each.number <= moment and each.tokens.shape == tensor.shape[:-1]]
            if not tables or tensor.is_leaf:  # The model is cut off from it, and may learn in several passes.
                return None
            return max(tables, key=lambda each: (each.fits(width), not each.is_a_count, each.number)).places

        return self._places.of(vectors, numbered)

    def _locate(self, scores: Tensor, axis: int, width: int = 0) -> tuple[Table, Tensor] | None:
        """Return the table that the scores are for, and the place of each vector along `axis`."""
        places = self._places_of(scores, width := width or scores.shape[axis])
        if places is None or places.ndim != scores.ndim or places.shape[axis] != 1 or not places.numel():
            return None
        number, places = int(places.max()) // STRIDE, places.squeeze(axis)
        if not (table := next((each for each in self.tables if each.number == number), None)):
            return None
        if table.fits(width):
            table.scores = scores.select(axis, 0), places
        # A classifier reads one position of each row.
        return (table, places) if table.scores or 2 * places.numel() > table.tokens.size else None

    # The loss

    def _on_gradient(self, tensor: Any, read: Callable[[Tensor], Any]) -> None:
        def hook(gradient: Tensor | None) -> Any:
            return None if gradient is None or self._is_asking else self._guarded(lambda: read(gradient))

        if tensor.requires_grad:
            tensor.register_hook(hook)

    def _note_cross_entropy(self, call: Call, result: Tensor) -> None:
        scores, labels = call.args[:2]
        is_ignored = labels == call.kwargs.get("ignore_index", -100)
        if has_values(weights := call.kwargs.get("weight", 0)):
            is_ignored |= weights[labels.masked_fill(is_ignored, 0)] == 0
        self._note_pick(self._locate(scores, 1), labels, labels.masked_fill(is_ignored, NO_TARGET), result)

    def _note_gather(self, call: Call, result: Tensor) -> None:
        scores, labels = call.operands[0], call.operands[-1]
        axis: int = call.argument(1 if call.name == "gather" else 2, "dim")
        picks_one = isinstance(axis, int) and is_whole(labels) and labels.shape[axis] == 1
        if picks_one and self._is_a_vocabulary(scores.shape[axis]):
            self._note_pick(self._locate(scores, axis), labels, labels.squeeze(axis).clone(), result)

    def note_function(self, operands: list[Tensor], result: Any) -> None:
        """A fused loss takes the last layer's weight in place of the scores, and gives a number for each label."""
        each, labels = next(tensors_in(result), None), next(filter(is_whole, operands), None)
        widths = [len(one) for one in operands[1:] if one.ndim == 2 and self._is_a_vocabulary(len(one))]
        if each is None or labels is None or not widths or not each.requires_grad:
            return
        self._has_scored = True
        if each.shape == labels.shape and (found := self._locate(operands[0], -1, widths[0])):
            (table, places), targets = found, labels.clamp(min=NO_TARGET)
            # Such a loss may shift the labels by itself.
            if places.shape == labels.shape and shift_of([(table.tokens, table.spread(places, targets))]) != 0:
                self._note_pick(found, labels, targets, each)

    def _note_pick(self, found: tuple[Table, Tensor] | None, labels: Tensor, targets: Tensor, result: Tensor) -> None:
        if not found or found[1].shape != targets.shape:
            return
        (table, places), is_hollow = found, isinstance(result, Hollow)
        asked = table.spread(places, targets)
        # The labels may be embedded too, for another purpose.
        for each in (table, *(each for each in self.tables if each is not table and each.tokens.shape == asked.shape)):
            if shift_of([(each.tokens, asked)]) == 1:
                table.was_picked = each.asks_for_the_next = True
                table = each
                break
        table.site = self._origins.of(labels) or table.site
        self._picks.append(result.grad_fn)

        def read(gradient: Tensor) -> Tensor | None:
            if has_values(gradient) and gradient.ndim:
                weights = gradient.reshape(targets.shape).nan_to_num(0)
                self._is_rewarded |= bool(weights.min() < 0 < weights.max())
                table.add_targets(table.spread(places, targets.masked_fill(weights == 0, NO_TARGET)))
            elif not gradient.ndim:
                table.add_targets(table.spread(places, targets))
            table.was_picked = True
            return Hollow(gradient) if is_hollow else None  # It would grow as large as the scores.

        self._on_gradient(result, read)

    def _note_scores(self, scores: Tensor) -> None:
        self._has_scored = True
        if not (found := self._locate(scores, -1)):
            return
        table, places = found

        def read(gradient: Tensor) -> None:
            if has_values(gradient):
                lowest, highest = gradient.aminmax(dim=-1)
                table.add_learning(table.spread(places, highest > lowest, 0))
                if not table.was_picked and (targets := _targets_in(gradient)) is not None:
                    self._is_rewarded |= bool(((targets >= 0) & ((gradient > 0).sum(-1) == 1)).any())
                    table.add_targets(table.spread(places, targets))

        self._on_gradient(scores, read)

    # The backward pass

    def before_backward(self, loss: Any, *, may_ask: bool) -> None:
        if isinstance(loss, Hollow) and self._picks:
            self._may_learn_otherwise = any(not node.next_functions for node in nodes_behind(loss, self._picks))
            # A real gradient stays real while only data weighs it.
            loss.register_hook(lambda gradient: torch.ones(gradient.shape, dtype=gradient.dtype, device="cpu"))  # type: ignore[no-untyped-call]
        for table in self.tables:
            table.reach = None if table.is_moved else table.reach
            is_packed = any(np.any(restarts_in(each)) for each in table.companions)
            if may_ask and not table.reach and (is_packed or not table.asks_for_the_next):
                self._is_asking = True
                try:
                    table.reach = reach_by_gradient(table)
                finally:
                    self._is_asking = False

    def lessons(self) -> Iterator[Lesson]:
        largest = max((each.size for each in self.tables if not each.is_a_count), default=0)
        for table in self.tables:
            if table.heads or table.scores or (table.size == largest and not table.is_a_count):
                counts = [each.tokens for each in self.tables if each.is_a_count and each is not table]
                table.companions += [each for each in counts if each.shape == table.tokens.shape]
                lesson = lesson_of(table)
                lesson.predicts_tokens, lesson.is_rewarded = self._has_scored or bool(table.scores), self._is_rewarded
                lesson.learning_rows = None if self._may_learn_otherwise else lesson.learning_rows
                yield lesson

    def release(self) -> None:
        """The hooks in the graph refer to this, and Python cannot collect a circle that runs through the graph."""
        for table in self.tables:
            table.embedded, table.scores = torch.empty(0), None
        self.tables.clear()
        self._places, self._picks, self.given = Places(), [], []


def _is_beside(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """A mask may have further axes of length 1, and may be made of floats."""
    if not has_values(tensor) or list(tensor.squeeze().shape) != [size for size in shape if size > 1]:
        return False
    return is_whole(tensor) or bool(((tensor == 0) | (tensor == 1)).all())


def _note_learning(table: Table, gradient: Tensor) -> None:
    if has_values(gradient):
        table.add_learning(table_of((gradient.abs() > 0).any(-1)))


def _targets_in(gradient: Tensor) -> Tensor | None:
    """A loss that pulls or pushes one token has a gradient that this token dominates. Any other gives None."""
    (lowest, pulled), (highest, pushed), total = gradient.min(-1), gradient.max(-1), gradient.abs().sum(-1)
    is_pushed = ((gradient > 0).sum(-1) == 1) & ((gradient < 0).sum(-1) > 1)
    is_clear = highest.where(is_pushed, -lowest) >= _DOMINANT * total
    if 20 * (~is_clear).sum() > (total != 0).sum():
        return None
    return pushed.where(is_pushed, pulled).masked_fill(~is_clear, UNKNOWN).masked_fill(total == 0, NO_TARGET)
