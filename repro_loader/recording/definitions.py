"""Record where the user wrote the parts of a pipeline, for the findings that no probe can tie to one line."""

from __future__ import annotations

import inspect
import types
from typing import Any

from repro_loader.history.events import Definition
from repro_loader.history.values.fields import attributes
from repro_loader.recording.callsite import origin
from repro_loader.recording.context import emit_once

_WRAPPED = ("sampler", "stream", "dataset")
_MOST_WRAPPERS = 4


def note_definition(role: str, part: Any, method: str = "__call__") -> None:
    """Record the function `part`, or its `method`. Behind a library's wrapper, such as `Subset`, look inside."""
    for _ in range(_MOST_WRAPPERS):
        function = part if type(part) is types.FunctionType else inspect.getattr_static(type(part), method, None)
        if _is_users(function):
            code, name = function.__code__, function.__qualname__.rpartition("<locals>.")[2]
            return emit_once(Definition(role, f"{code.co_filename}:{code.co_firstlineno} ({name})"))
        held = attributes(part)
        inside = [held[name] for name in _WRAPPED if name in held and (name == "sampler") == (role == "sampler")]
        if not inside:
            break
        part = inside[0]
    return None


def _is_users(function: Any) -> bool:
    if type(function) is not types.FunctionType or str(function.__module__).startswith("repro_loader.reference"):
        return False
    return origin(function.__code__.co_filename) == "user" and not function.__code__.co_filename.startswith("<")
