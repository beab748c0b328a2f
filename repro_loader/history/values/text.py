"""Rows of tokens, and how they are found in a batch or a document.

One field of a batch is taken for its text: the first whose integers vary about as much as any field's do. Masks,
position ids and document ids mostly repeat or count up.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from repro_loader.history.values.digest import dense_parts, without_function_modes
from repro_loader.history.values.fields import Scope, array_library, children, fields_of, joined
from repro_loader.history.values.rows import Column, column_of, concatenated

IGNORED = 2**32 - 1

SHORTEST_ROW = 8
_FEWEST_VALUES = 3
_MOST_LIKE_FIELDS = 3  # a longer list of sequences holds rows rather than fields
_WORTH_OF_COUNTING_UP = 0.1  # against a step to any other value
_MOST_DISTINCT = 0.9  # A lone sequence with fewer repeated values than this is a batch of ids.


@dataclass
class Text:
    tokens: Column  # of all rows, one after another
    lengths: Column  # of the rows

    @classmethod
    def of(cls, rows: Iterable[Column]) -> Text:
        """Negative numbers mark padding or what a loss ignores. All of them become `IGNORED`."""
        rows = list(rows)
        tokens = np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64, casting="unsafe")
        return cls(column_of(np.where(tokens < 0, IGNORED, tokens)), column_of(list(map(len, rows))))

    @classmethod
    def joined(cls, parts: Iterable[Text]) -> Text:
        parts = list(parts)
        return cls(concatenated(each.tokens for each in parts), concatenated(each.lengths for each in parts))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def starts(self) -> Column:
        """Where each row begins, and at last where all end."""
        return np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def row_at(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, side="right")) - 1

    def rows(self, chosen: Column) -> Text:
        """Return the rows for which `chosen` is true."""
        return Text(self.tokens[np.repeat(chosen, self.lengths.astype(np.intp))], self.lengths[chosen])

    def first(self, tokens: int) -> Text:
        if tokens >= len(self):
            return self
        row = self.row_at(tokens)
        return Text(self.tokens[:tokens], np.append(self.lengths[:row].astype(np.int64), tokens - self.starts[row]))

    def transposed(self) -> Text:
        """Return the columns as rows, if the rows are equally long."""
        if not len(self) or np.ptp(self.lengths):
            return self
        width = int(self.lengths[0])
        return Text(self.tokens.reshape(-1, width).T.reshape(-1), column_of([len(self.lengths)] * width))

    def without(self, token: int | None) -> Text:
        if token is None:
            return self
        removed = np.searchsorted(np.flatnonzero(self.tokens == token), self.starts)
        return Text(self.tokens[self.tokens != token], np.diff(self.starts - removed))


def _integers(value: Any) -> Column | None:
    library = array_library(value)
    if library == "torch":
        with without_function_modes(value):
            if "int" not in str(value.dtype) or value.ndim not in (1, 2) or value.is_nested or value.is_meta:
                return None
            # `numpy()` on the user's own storage would forbid resizing it.
            return dense_parts(value)[0].clone().numpy()  # type: ignore[no-any-return]
    if library == "numpy":
        return np.asarray(value) if value.dtype.kind in "iu" and value.ndim in (1, 2) else None
    is_numbers = isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], (int, np.integer))
    return _integers(np.array(value)) if is_numbers and not isinstance(value[0], bool) else None


def _holds_rows(path: str, value: Any) -> bool:
    is_list = isinstance(value, (list, tuple)) and not hasattr(value, "_fields")
    return is_list and (_integers(value) is not None or bool(_as_list_of_rows(value)) or _are_samples(value))


def _are_samples(items: Any) -> bool:
    return len(items) > 0 and all(isinstance(item, Mapping) for item in items)


def _as_list_of_rows(items: Any) -> list[Any]:
    rows = [_integers(item) for item in items] if len(items) and _integers(items[0]) is not None else []
    return rows if all(row is not None and row.ndim == 1 for row in rows) else []


def _sequences(batch: Any, scope: Scope, by_column: bool, within: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each field of integers, as an array or as a list of rows."""
    for path, value in fields_of(batch, scope, _holds_rows, within):
        if (array := _integers(value)) is not None:
            yield path, array
        elif not isinstance(value, (list, tuple)):
            continue
        elif _are_samples(value):  # They were not collated.
            columns = {name: [item.get(name) for item in value] for name in value[0]}
            yield from _sequences(columns, scope, False, path)
        elif (rows := _as_list_of_rows(value)) and (path or len(rows) > _MOST_LIKE_FIELDS):
            is_transposed = by_column and array_library(value[0]) == "torch" and len(set(map(len, rows))) == 1
            yield path, np.stack(rows, 1) if is_transposed else rows
        elif rows:  # So few may be a small batch, or fields.
            yield from [(path, rows)] if isinstance(value, list) else []
            yield from ((joined(path, name), _integers(child)) for name, child in children(value))


def _as_rows(field: Any, is_time_first: bool = False) -> list[Column]:
    if not isinstance(field, np.ndarray):
        return list(field)
    return [field] if field.ndim == 1 else list(field.T if is_time_first else field)


def _targets_of(inputs: Any, field: Any) -> Any:
    """Return the field in the shape of the inputs, or None if it has no such shape. Targets are often flattened."""
    if isinstance(inputs, np.ndarray):
        return field.reshape(inputs.shape) if isinstance(field, np.ndarray) and field.size == inputs.size else None
    return field if list(map(len, inputs)) == list(map(len, _as_rows(field))) else None


def _variety(rows: list[Column]) -> float:
    tokens, longest = np.concatenate(rows).astype(np.int64), max(map(len, rows))
    if len(np.unique(tokens)) < _FEWEST_VALUES:
        return 0
    steps = np.diff(tokens)[tokens[1:] != 0]  # Position ids go back to 0 with each row and document.
    counts_up = int((steps == 1).sum()) if tokens.max() > longest + 1 else 0  # They also stay below the length.
    return float(((steps != 0) & (steps != 1)).sum() + _WORTH_OF_COUNTING_UP * counts_up)


def _most_varied(fields: Mapping[str, list[Column]]) -> str | None:
    varieties = {path: _variety(rows) for path, rows in fields.items() if rows}
    best = max(varieties.values(), default=0)
    return next((path for path, variety in varieties.items() if 2 * variety >= best > 0), None)


class TextFinder:
    """Reads the text of one pipeline's batches. The first batch decides which field that is, if any."""

    def __init__(self, scope: Scope, *, by_column: bool, may_be_one_row: bool, batch_size: int | None = None) -> None:
        """`by_column` is for torch's collation, which makes samples that are lists into one tensor for each place."""
        self._scope, self._by_column, self._may_be_one_row = scope, by_column, may_be_one_row
        self._has_one_sample, self._has_chosen = batch_size == 1, False
        self.path: str | None = None
        self._targets: str | None = None
        self._is_time_first = False  # The targets show it. Without them, the ledger tries both ways.

    def read(self, batch: Any) -> Text | None:
        if self._has_chosen and self.path is None:
            return None
        fields = dict(_sequences(batch, self._scope, self._by_column))
        if not self._has_chosen:
            self._choose(fields)
        if self.path not in fields:
            return None
        rows = _as_rows(fields[self.path], self._is_time_first)
        if self._targets in fields and (targets := _targets_of(fields[self.path], fields[self._targets])) is not None:
            # The last token of a row is only among its targets.
            ahead = _as_rows(targets, self._is_time_first)
            rows = [np.append(row, following[-1:]) for row, following in zip(rows, ahead, strict=True)]
        return Text.of(rows)

    def _choose(self, fields: dict[str, Any]) -> None:
        self._has_chosen = True
        candidates = {path: _as_rows(field) for path, field in fields.items() if self._could_be_text(field)}
        self.path = _most_varied(candidates)
        if self.path is None:
            return
        for path, is_time_first in itertools.product(fields.keys() - {self.path}, (True, False)):
            if (targets := _targets_of(fields[self.path], fields[path])) is not None:
                pairs = zip(_as_rows(fields[self.path], is_time_first), _as_rows(targets, is_time_first), strict=True)
                if all(len(own) > 1 and np.array_equal(own[1:], ahead[:-1]) for own, ahead in pairs):
                    self._targets, self._is_time_first = path, is_time_first

    def _could_be_text(self, field: Any) -> bool:
        if isinstance(field, np.ndarray) and field.ndim == 1:
            has_repeats = len(np.unique(field)) < _MOST_DISTINCT * len(field)
            return self._may_be_one_row and len(field) >= 2 * SHORTEST_ROW and has_repeats
        # Time may be the first axis of a grid. A single column has a label for each sample, unless there is only one.
        is_a_grid = isinstance(field, np.ndarray) and (field.shape[1] > 1 or self._has_one_sample)
        return max([len(field) if is_a_grid else 0, *map(len, field)]) >= SHORTEST_ROW


def text_of_documents(documents: Iterable[Any], scope: Scope) -> Text | None:
    """A document is a sequence of tokens, or a sample with such a field."""
    rows: list[Column] = []
    path = None
    for document in documents:
        fields = dict(_sequences(document, scope, by_column=False))
        if path is None:
            path = "" if "" in fields else _most_varied({name: _as_rows(field) for name, field in fields.items()})
        if path in fields:
            rows.append(np.concatenate(_as_rows(fields[path])))
        elif isinstance(document, (list, tuple)) and not document:
            rows.append(np.empty(0, np.int64))
        else:
            return None
    return Text.of(rows).without(IGNORED) if rows else None
