"""Read sample ids out of a batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.history.values.digest import describe
from repro_loader.history.values.fields import SCALARS, leaves
from repro_loader.history.values.rows import KEY, Rows, column_of, number_for
from repro_loader.recording.context import current_pass


def rows_of_ids(ids: Sequence[str], *, show: bool = False) -> Rows:
    shown = {row: {KEY: name} for row, name in enumerate(ids) if not name.isdigit()} if show else {}
    return Rows(len(ids), {KEY: column_of(list(map(number_for, ids)))}, shown)


def ids_by_key(key: Any, batch: Any) -> list[str]:
    if callable(key):
        try:
            found = key(batch)
        except Exception as error:
            raise UsageError(f"key: the function raised {error!r} for a batch with {_fields(batch)}") from error
        return as_ids(found, tuples_are_ids=True)
    try:
        return as_ids(_select(batch, key.split(".")))
    except (LookupError, AttributeError, TypeError):
        raise UsageError(f"key: there is no field {key!r} in a batch with {_fields(batch)}") from None


def labels_of(field: str, batch: Any) -> list[str]:
    """Return each sample's value of the field that `mixture` names, as the user would type it."""
    try:
        values = _select(batch, field.split("."))
    except (LookupError, AttributeError, TypeError):
        if current_pass():  # A script's other loaders need not have it.
            return []
        raise UsageError(f"mixture: there is no field {field!r} in a batch with {_fields(batch)}") from None
    values = values.tolist() if hasattr(values, "tolist") else values
    each = values if isinstance(values, (list, tuple)) else [values]
    return [str(value.tolist() if hasattr(value, "tolist") else value) for value in each]


def _fields(batch: Any) -> str:
    names = [path for path, _ in leaves(batch) if path]
    return f"the fields {', '.join(names[:12])}" if names else "no named fields"


def _select(value: Any, path: list[str]) -> Any:
    if not path:
        return value
    name, rest = path[0], path[1:]
    if isinstance(value, Mapping):
        return _select(value[int(name) if name not in value and name.isdigit() else name], rest)
    if isinstance(value, (list, tuple)) and not hasattr(value, name):
        return _select(value[int(name)], rest) if name.isdigit() else [_select(item, path) for item in value]
    return _select(getattr(value, name), rest)


def as_ids(value: Any, *, tuples_are_ids: bool = False) -> list[str]:
    """Flatten `value` to ids. With `tuples_are_ids`, a tuple inside it, such as (file, row), is one id."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, SCALARS):
        return [repr(value)]
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        return [describe(value).digest]
    ids = []
    for item in value:
        if tuples_are_ids and isinstance(item, tuple):
            ids.append(f"({', '.join(as_ids(item))})")
        else:
            ids += as_ids(item, tuples_are_ids=tuples_are_ids)
    return ids


def sampler_ids(item: Any) -> list[str]:
    """Return the ids in one item of a sampler or a batch sampler."""
    if type(item) is int:  # the usual case, of which an epoch may have millions
        return [str(item)]
    return as_ids([item], tuples_are_ids=True)
