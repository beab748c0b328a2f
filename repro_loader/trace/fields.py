"""Take a sample or a batch apart into named fields, such as `image` or `meta.boxes.0`."""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import sys
import types
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.scenario.limits import MAX_DEPTH

SCALARS = (type(None), bool, int, float, complex, str, bytes)
BY_TEXT = (enum.Enum, PurePath, range, slice, uuid.UUID, decimal.Decimal, datetime.date, datetime.timedelta)
BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_WHOLE = (*SCALARS, *BY_TEXT, *BY_NAME, bytearray, memoryview, set, frozenset)
_ARRAYS = {("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic"), ("PIL.Image", "Image")}

# A container that several paths lead to is taken apart at each, so that sharing makes no difference. In a densely
# linked graph the paths are countless, so from this many repeats on it is only named.
_MOST_REPEATS = 1000
# A longer run of scalars is one value, such as a list of tokens, rather than a record.
_LONGEST_RECORD = 8


def is_a(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, but never imports: a value's class has been imported already."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


@functools.lru_cache(maxsize=1024)
def _library_of(kind: Any) -> str | None:
    names = ((base.__module__, base.__name__) for base in kind.__mro__)
    return next((name[0] for name in names if name in _ARRAYS), None)


def array_library(value: Any) -> str | None:
    """Return "torch", "numpy" or "PIL.Image" for one of their arrays."""
    kind: Any = type(value)
    return _library_of(kind)


@functools.lru_cache(maxsize=1024)
def _is_leaf(kind: Any) -> bool:
    return issubclass(kind, _WHOLE) or _library_of(kind) is not None


def is_array(value: Any) -> bool:
    return array_library(value) is not None


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, slots included, without running its code."""
    found: dict[str, Any] = {}
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType):
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:  # the slot is empty
                        continue
    try:
        return {**found, **object.__getattribute__(value, "__dict__")}
    except (AttributeError, TypeError):
        return found


def leaves(value: Any, ignore: Collection[str] = (), within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield `(path, leaf)`. `within` holds the ids of the containers around `value`, to stop at cycles."""
    stack = [("", value, within)]
    opened: dict[int, tuple[int, Any]] = {}  # each container's number; it is kept so that its id stays its own
    repeats = 0
    while stack:
        path, item, outer = stack.pop()
        if ignore and any(_matches(path, name) for name in ignore):
            continue
        if _is_leaf(type(item)):  # type: ignore[arg-type]
            yield path, item
        elif id(item) in outer:
            yield path, "<cycle>"
        elif id(item) in opened and (repeats := repeats + 1) > _MOST_REPEATS:
            yield path, f"<container {opened[id(item)][0]}>"
        elif len(outer) >= MAX_DEPTH:
            field = ".".join(path.split(".")[:3])
            raise UsageError(f"the field {field}... is nested more than {MAX_DEPTH} deep; leave it out with ignore=")
        elif children := list(_children(item)):
            opened.setdefault(id(item), (len(opened), item))
            inner = (*outer, id(item))
            stack += [(f"{path}.{name}" if path else name, child, inner) for name, child in reversed(children)]
        else:
            yield path, item


def _matches(path: str, name: str) -> bool:
    # A named field is ignored at any depth, since collation may wrap it in a list.
    return path == name or (not name.isdigit() and path.endswith(f".{name}"))


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) is tuple and len(value) <= _LONGEST_RECORD:  # the usual sample
        yield from zip(map(str, range(len(value))), value, strict=True)
    elif isinstance(value, Mapping):
        for number, (key, item) in enumerate(value.items()):
            if isinstance(key, (*SCALARS, *BY_TEXT)):
                yield str(key), item
            else:
                yield f"<{number}>", (key, item)
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from zip(value._fields, value, strict=False)
    elif isinstance(value, (list, tuple, deque)):
        if len(value) <= _LONGEST_RECORD or not all(type(item) in SCALARS for item in value):
            yield from ((str(number), item) for number, item in enumerate(value))
    elif is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series"):
        yield from value.to_dict().items() if value.ndim == 1 else _children(value.to_dict("list"))
    else:
        yield from (attributes(value) or _pickled_state(value)).items()


def _pickled_state(value: Any) -> dict[str, Any]:
    """An object written in C shows its contents only to pickle."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:  # an opaque handle: only its type counts
        return {}
    return {} if isinstance(recipe, str) else {"<state>": recipe[1:3]}
