"""Summarise each field of the first samples and batches, so that rows can be traced back.

A summary adds up the hashes of the values. So it does not depend on their layout, and padding can be subtracted.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from repro_loader.history.events import BatchCells, Cell, SampleCells
from repro_loader.history.values.digest import Description, dense_parts, preview
from repro_loader.history.values.fields import array_library, children, fields_of, joined
from repro_loader.history.values.rows import Column, number_for_bytes, scrambled
from repro_loader.recording.context import emit, here
from repro_loader.recording.hooks import Probe
from repro_loader.settings.limits import MAX_ROWS
from repro_loader.settings.perturbations import FollowSamples

# Each side records this much, and at least a few batches however large they are.
_ROWS, _VALUES, _FEWEST_BATCHES = 256, 10_000_000, 3
_DEEPEST = 4
_LONGEST_RECORD = 8


def _numbers(value: Any) -> Column | None:
    """Return a copy in the type that any number keeps through collation, or None if `value` is not all numbers."""
    if array_library(value) == "torch":
        parts = dense_parts(value)
        is_plain = len(parts) == 1 and not value.is_nested and not value.is_complex()
        return parts[0].to(torch.float32, copy=True).numpy() if is_plain else None
    if isinstance(value, (list, tuple)):
        innermost = value
        while isinstance(innermost, (list, tuple)) and innermost:
            innermost = innermost[0]
        if not isinstance(innermost, (int, float, np.number, list, tuple)):
            return None
    elif not array_library(value) and not isinstance(value, (int, float)):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # The list is ragged or mixed.
        return None
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype.kind in "biuf" else None


def is_blank(leaf: Any) -> bool:
    numbers = _numbers(leaf)
    return leaf is None or (numbers is not None and numbers.size > 1 and bool(numbers.min() == numbers.max()))


def _cells(rows: Column) -> list[Cell]:
    """Return one for each entry along the first axis."""
    flat = np.ascontiguousarray(rows.reshape(len(rows), rows.size // len(rows)))
    if not flat.size:
        return [Cell(0, 0, (0, 0), "[]")] * len(rows)
    hashes = scrambled(flat.view(np.uint32), "")
    return [
        Cell(
            int(total), len(row), (int(row[0]), int(row[-1])), preview(shown), values.item() if len(row) == 1 else None
        )
        for total, row, shown, values in zip(hashes.sum(axis=1), hashes, rows, flat, strict=True)
    ]


def _is_sequence_of_numbers(path: str, value: Any) -> bool:
    """A short sequence at the top of a sample is a record, even if it holds numbers."""
    return _is_list(value) and bool(path or len(value) > _LONGEST_RECORD) and _numbers(value) is not None


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _fields(sample: Any, within: str = "") -> Iterator[tuple[str, Column | str]]:
    """Yield the arrays and texts of one sample."""
    for path, value in fields_of(sample, here.scope, _is_sequence_of_numbers, within):
        if isinstance(value, str):
            yield path, value
        elif value is None:  # It stands for no items, such as no boxes.
            yield path, np.empty(0, np.float32)
        elif (numbers := _numbers(value)) is not None:
            yield path, numbers


def _cell(field: Column | str) -> Cell:
    if isinstance(field, str):
        number = number_for_bytes(field.encode(errors="backslashreplace"))
        return Cell(number, 1, (number, number), preview(field))
    return _cells(field[np.newaxis])[0]


def _columns(batch: Any, within: str = "") -> Iterator[tuple[str, list[Cell]]]:
    """Yield each way to read a part of a batch as rows. A padded sequence often has its rows on the second axis."""
    for path, value in fields_of(batch, here.scope, lambda path, part: _is_list(part), within):
        if array_library(value) and (numbers := _numbers(value)) is not None:
            axes = [axis for axis, length in enumerate(numbers.shape[:2]) if 1 < length <= MAX_ROWS]
            yield from ((path, _cells(np.moveaxis(numbers, axis, 0))) for axis in axes)
        if _is_list(value) and 1 < len(value) <= MAX_ROWS:
            items = [dict(_fields(item, "*")) for item in value]
            for inner in (inner for inner in items[0] if all(inner in item for item in items)):
                yield path if inner == "*" else joined(path, inner), [_cell(item[inner]) for item in items]
        if _is_list(value) and len(value) <= _LONGEST_RECORD and path.count(".") < _DEEPEST:
            yield from _columns(dict(children(value)), path)


def _regrouped(batch: Any, rows: set[int]) -> Iterator[tuple[str, list[Cell]]]:
    """Yield as rows what was joined end to end, as boxes or nodes are, with each item's row in a vector or a column."""
    arrays = {path: each for path, each in _fields(batch) if not isinstance(each, str) and each.ndim in (1, 2)}
    vectors = {path: each for path, each in arrays.items() if each.ndim == 1}
    for path, items in arrays.items():
        ways = [(numbers, items) for other, numbers in vectors.items() if other != path and len(numbers) == len(items)]
        if items.ndim == 2 and items.shape[1] > 1:  # The samples lack the first column, or hold zeros in it.
            ways += [(items[:, 0], each) for each in (items[:, 1:], np.pad(items[:, 1:], ((0, 0), (1, 0))))]
        for (numbers, values), count in itertools.product(ways, rows):
            if np.isin(numbers, np.arange(count)).all() and (np.diff(numbers) >= 0).all():
                yield path, [_cell(group) for group in np.split(values, np.searchsorted(numbers, np.arange(1, count)))]


def cells_of_sample(sample: Any) -> SampleCells:
    fields = dict(_fields(sample))
    sized = {path: len(field) for path, field in fields.items() if not isinstance(field, str) and field.ndim}
    lengths = {path: _cell(np.array(length, np.float32)) for path, length in sized.items()}
    return SampleCells({path: _cell(field) for path, field in fields.items()}, lengths)


def cells_of_batch(batch: Any, number: int) -> BatchCells:
    columns = list(_columns(batch))
    first_axes = {len(cells) for cells in dict(reversed(columns)).values() if len(cells) <= _ROWS}
    return BatchCells(number, columns, list(_regrouped(batch, first_axes)))


class CellProbe(Probe):
    name = "values"
    wanted_by = FollowSamples
    sees_later_epochs = False

    def __init__(self) -> None:
        self._rows = self._values = 0
        self._wants_samples = True
        self._batch_values = self._batch_rows = 0

    def reader_begins(self, dataset: Any) -> None:
        self._rows = self._values = 0

    def epoch_begins(self) -> None:
        self._batch_values = self._batch_rows = 0

    def before_fetch(self, fetcher: Any, indices: Any, number: int) -> None:
        self._wants_samples = here.iterating and _has_room(number, self._rows, self._values)

    def sample_recorded(self, sample: Any, described: Description) -> None:
        if self._wants_samples:
            emit(cells_of_sample(sample))
            self._rows, self._values = self._rows + 1, self._values + described.volume

    def batch_recorded(self, batch: Any, number: int) -> None:
        if _has_room(number, self._batch_rows, self._batch_values):
            emit(event := cells_of_batch(batch, number))
            first_axes = dict(reversed(event.columns)).values()
            self._batch_rows += min(map(len, first_axes), default=_ROWS)
            self._batch_values += sum(cell.size for cells in first_axes for cell in cells)


def _has_room(batches: int, rows: int, values: int) -> bool:
    return batches < _FEWEST_BATCHES or (rows < _ROWS and values < _VALUES)
