"""Cut a batch into rows along an axis that its fields share, be they tensors, arrays or lists.

Nothing says that a value is a batch, so a single sample may be cut into its tokens or channels. The identity then finds
that such rows name nothing, and takes the value whole.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from repro_loader.history.values.digest import dense_parts, describe, memory_of, preview, without_function_modes
from repro_loader.history.values.fields import SCALARS, Scope, array_library, children, fields_of, joined
from repro_loader.history.values.rows import Column, Endings, Rows, column_of, number_for_bytes, scrambled
from repro_loader.settings.limits import MAX_ROWS

_MOST_LIKE_FIELDS = 3  # a longer list of like arrays holds samples rather than fields
_LONGEST_COUNTED_RUN = 255


def cut_into_rows(batch: Any, scope: Scope, shown_rows: int = 0) -> Rows | None:
    """Cut along the first axis, or return None if no field has one. The first `shown_rows` get readable values too."""
    fields = dict(fields_of(batch, scope, _holds_rows))
    lengths = Counter(len(value) for value in fields.values() if _has_axis(value))
    # A list may be of any length by its nature, such as the channels of a mean, so arrays settle a tie.
    of_arrays = {len(value) for value in fields.values() if _has_axis(value) and array_library(value)}
    count = max(lengths, key=lambda length: (lengths[length], length in of_arrays), default=0)
    return _cut(dict(_with_length(fields, count, scope)), count, scope, shown_rows)


def cut_into_columns(batch: Any, scope: Scope, shown_rows: int = 0) -> Rows | None:
    """Cut along the second axis, as for sequences with time first, if every field that has an axis agrees with that."""
    fields = {path: value for path, value in fields_of(batch, scope, _holds_rows) if _has_axis(value)}
    turned = {path: value.swapaxes(0, 1) for path, value in fields.items() if _is_a_grid(value)}
    if not turned or len(counts := set(map(len, (fields | turned).values()))) > 1:
        return None
    return _cut(fields | turned, counts.pop(), scope, shown_rows)


def _cut(fields: dict[str, Any], count: int, scope: Scope, shown_rows: int) -> Rows | None:
    if not 0 < count <= MAX_ROWS:
        return None
    rows = Rows(count)
    for path, value in fields.items():
        with without_function_modes(value):
            part = _cut_field(value, scope, min(count, shown_rows))
        rows.columns.update((joined(path, name), part.columns[name]) for name in part.fields)
        if len(part.columns) > len(part.fields):  # its items have different fields
            rows.columns[path] = part.contents()
        rows.widths |= {(path, width) for _, width in part.widths}
        rows.endings.update((path, endings) for endings in part.endings.values())
        for row, values in part.shown.items():
            rows.shown.setdefault(row, {}).update((joined(path, name), text) for name, text in values.items())
    return rows


def _has_axis(value: Any) -> bool:
    if array_library(value) in ("torch", "numpy"):
        return bool(value.ndim)
    return isinstance(value, (list, tuple, deque))


def _is_a_grid(value: Any) -> bool:
    return array_library(value) in ("torch", "numpy") and value.ndim > 1 and not getattr(value, "is_nested", False)


def _holds_rows(path: str, value: Any) -> bool:
    is_sequence = isinstance(value, (list, tuple, deque)) and not hasattr(value, "_fields")
    return is_sequence and bool(path or not _is_record(value))


def _is_record(items: Any) -> bool:
    """Tell a sequence of fields, such as images and labels, from a sequence of samples."""
    if isinstance(items, tuple):
        return len(items) <= _MOST_LIKE_FIELDS or len(set(map(_kind_of, items))) > 1 or _share_only_rows(items)
    if len(set(map(_kind_of, items))) > 1:
        return not all(type(item) in SCALARS for item in items)
    arrays = all(array_library(item) and _has_axis(item) for item in items)
    return arrays and 0 < len(items) <= _MOST_LIKE_FIELDS and len(set(map(len, items))) == 1


def _share_only_rows(items: Any) -> bool:
    shapes = {tuple(getattr(item, "shape", ())) for item in items}
    return len(shapes) > 1 and len({shape[:1] for shape in shapes}) == 1


def _kind_of(value: Any) -> Any:
    return (type(value), value.dtype, value.ndim) if array_library(value) in ("torch", "numpy") else type(value)


def _with_length(fields: dict[str, Any], count: int, scope: Scope) -> Iterator[tuple[str, Any]]:
    """Yield the fields that have `count` rows, also from within a list of fields, such as two views of each image."""
    for path, value in fields.items():
        if _has_axis(value) and len(value) == count:
            yield path, value
        elif isinstance(value, (list, tuple)) and len(value) <= _MOST_LIKE_FIELDS:
            for name, child in children(value):
                inner = fields_of(child, scope, _holds_rows, joined(path, name))
                yield from ((where, each) for where, each in inner if _has_axis(each) and len(each) == count)


def _cut_field(value: Any, scope: Scope, shown_rows: int) -> Rows:
    cells = _as_unsigned(value)
    if cells is None:
        inner = Scope([name for name in scope.ignore if not name.isdigit()], scope.version)
        described = [describe(_as_one_value(item), inner, show=row < shown_rows) for row, item in enumerate(value)]
        return Rows.of([each.fields for each in described], [each.shown for each in described])
    rows = Rows(len(cells), shown={row: {"": preview(value[row])} for row in range(shown_rows)})
    rows.widths = frozenset({("", cells[0].nbytes)})
    if cells.ndim > 1:
        rows.columns[""] = column_of([number_for_bytes(row) for row in cells])
        rows.endings[""] = _endings(cells, rows.columns[""])
    else:
        rows.columns[""] = column_of(cells) if "int" in str(value.dtype) else scrambled(cells, "")
    return rows


def _as_one_value(item: Any) -> Any:
    """A list of whole numbers is a sequence, however short. It would otherwise be a record, with a field for each."""
    is_sequence = type(item) is list and all(type(each) is int and abs(each) < 2**63 for each in item)
    return np.array(item, np.int64) if is_sequence else item


def _endings(cells: Column, whole: Column) -> Endings:
    """A row may be padded along any of its axes, so all slices at their ends that hold only its last value go."""
    within = tuple(range(1, cells.ndim))
    last = cells[(slice(None), *(slice(-1, None) for _ in within))]
    kept = np.tile(cells.shape[1:], (len(cells), 1))  # for each row, its length along each axis
    for axis in (axis for axis in within if (cells.take([-1], axis) == last).all(within).any()):
        has_others: Any = (cells != last).any(tuple(other for other in within if other != axis))
        kept[:, axis - 1] = (has_others * np.arange(1, cells.shape[axis] + 1)).max(axis=1)
    removed = cells[0].size - kept.prod(axis=1)
    numbers = [
        number_for_bytes(row[tuple(map(slice, lengths))].tobytes()) if count else number
        for row, lengths, count, number in zip(cells, kept.tolist(), removed.tolist(), whole.tolist(), strict=True)
    ]
    return Endings(column_of(last.reshape(-1)), column_of(removed.clip(max=_LONGEST_COUNTED_RUN)), column_of(numbers))


def _as_unsigned(value: Any) -> Column | None:
    """Return the bits of a dense array of numbers as unsigned ones, in its shape, or None for anything else."""
    library = array_library(value)
    if library == "torch":
        parts = dense_parts(value)
        if len(parts) != 1 or value.is_nested or not value.numel():
            return None
        dense = parts[0].contiguous()
        flat = np.frombuffer(memory_of(dense), np.uint8)
        flat = flat if dense is value else flat.copy()  # only `value` outlives this call
    elif library == "numpy" and type(value) is np.ndarray and value.dtype.char in "?bBhHiIlLqQefdFD" and value.size:
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    else:
        return None
    width = len(flat) // int(np.prod(value.shape))
    return flat.view(f"u{min(width, 8)}").reshape(*value.shape, *([-1] if width > 8 else []))
