"""Cut a batch into rows along the first axis that its fields share, be they tensors, arrays or lists.

Nothing says that a value is a batch, so a single sample may be cut into its tokens or channels. The identity then finds
that such rows name nothing, and takes the value whole.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from repro_loader.scenario.limits import MAX_ROWS
from repro_loader.trace.digest import dense_parts, describe, memory_of, preview
from repro_loader.trace.fields import SCALARS, Scope, array_library, children, is_leaf, joined
from repro_loader.trace.rows import Rows, column_of, number_for_bytes, scrambled

_DEEPEST = 4  # containers around a field
_MOST_LIKE_FIELDS = 3  # a longer list of like arrays holds samples rather than fields


def cut_into_rows(batch: Any, scope: Scope, shown_rows: int = 0) -> Rows | None:
    """Return None if no field has an axis. The first `shown_rows` rows also get readable values."""
    fields = dict(_fields("", batch, scope, _DEEPEST))
    lengths = Counter(len(value) for value in fields.values() if _has_axis(value))
    # A list may be of any length by its nature, such as the channels of a mean, so arrays settle a tie.
    of_arrays = {len(value) for value in fields.values() if _has_axis(value) and array_library(value)}
    count = max(lengths, key=lambda length: (lengths[length], length in of_arrays), default=0)
    if not 0 < count <= MAX_ROWS:
        return None
    rows = Rows(count)
    for path, value in _with_length(fields, count, scope):
        part = _cut_field(value, scope, min(count, shown_rows))
        rows.columns.update((joined(path, name), part.columns[name]) for name in part.fields)
        if len(part.columns) > len(part.fields):  # its items have different fields
            rows.columns[path] = part.contents()
        rows.widths |= {(path, width) for _, width in part.widths}
        for row, values in part.shown.items():
            rows.shown.setdefault(row, {}).update((joined(path, name), text) for name, text in values.items())
    return rows


def _has_axis(value: Any) -> bool:
    if array_library(value) in ("torch", "numpy"):
        return bool(value.ndim)
    return isinstance(value, (list, tuple, deque))


def _fields(path: str, value: Any, scope: Scope, depth: int) -> Iterator[tuple[str, Any]]:
    if scope.ignore and scope.leaves_out(path):
        return
    is_sequence = isinstance(value, (list, tuple, deque)) and not hasattr(value, "_fields")
    if is_leaf(value) or not depth or (is_sequence and (path or not _is_record(value))):
        yield path, value
        return
    for name, child in children(value):
        yield from _fields(joined(path, str(name)), child, scope, depth - 1)


def _is_record(items: Any) -> bool:
    """Tell a sequence of fields, such as images and labels, from a sequence of samples."""
    if isinstance(items, tuple):
        return len(items) <= _MOST_LIKE_FIELDS or len(set(map(_kind_of, items))) > 1
    if len(set(map(_kind_of, items))) > 1:
        return not all(type(item) in SCALARS for item in items)
    arrays = all(array_library(item) and _has_axis(item) for item in items)
    return arrays and 0 < len(items) <= _MOST_LIKE_FIELDS and len(set(map(len, items))) == 1


def _kind_of(value: Any) -> Any:
    return (type(value), value.dtype, value.ndim) if array_library(value) in ("torch", "numpy") else type(value)


def _with_length(fields: dict[str, Any], count: int, scope: Scope) -> Iterator[tuple[str, Any]]:
    """Yield the fields that have `count` rows, also from within a list of fields, such as two views of each image."""
    for path, value in fields.items():
        if _has_axis(value) and len(value) == count:
            yield path, value
        elif isinstance(value, (list, tuple)) and len(value) <= _MOST_LIKE_FIELDS:
            for name, child in children(value):
                inner = _fields(joined(path, name), child, scope, _DEEPEST)
                yield from ((where, each) for where, each in inner if _has_axis(each) and len(each) == count)


def _cut_field(value: Any, scope: Scope, shown_rows: int) -> Rows:
    cells = _bytes_by_row(value)
    if cells is None:
        inner = Scope([name for name in scope.ignore if not name.isdigit()], scope.version)
        described = [describe(item, inner, show=row < shown_rows) for row, item in enumerate(value)]
        return Rows.of([each.fields for each in described], [each.shown for each in described])
    width = cells.shape[1]
    if value.ndim > 1 or width not in (1, 2, 4, 8):
        # Without its trailing zeros, a row is the same however far its batch was padded.
        column = column_of([number_for_bytes(row.tobytes().rstrip(b"\0") if not row[-1] else row) for row in cells])
    elif "int" in str(value.dtype):
        column = column_of(cells.view(f"u{width}")[:, 0])
    else:
        column = scrambled(cells.view(f"u{width}")[:, 0], "")
    return Rows(
        len(cells),
        {"": column},
        {row: {"": preview(value[row])} for row in range(shown_rows)},
        frozenset({("", width)}),
    )


def _bytes_by_row(value: Any) -> Any:
    """Return the memory of a dense array of numbers, with one line for each row, or None for anything else."""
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
    return flat.reshape(len(value), -1)
