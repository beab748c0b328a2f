"""Reversible replacement of attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Undoes its replacements on exit."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Send calls to `around(original, *args, **kwargs)`. The replacement pickles under the attribute's name."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        if not isinstance(owner, type):
            replacement.__module__, replacement.__qualname__ = owner.__name__, name
        self.set(owner, name, replacement)

    def wrap_class(self, module: Any, name: str, make: Callable[..., Any], *also: type) -> None:
        """Send calls of a class that cannot be patched to `make(real, *args, **kwargs)`.

        The stand-in answers `isinstance` as the real class does, and for the classes in `also`. It can be subclassed
        if the real one can.
        """
        real = getattr(module, name)
        kinds = (real, *also) if isinstance(real, type) else also
        can_subclass = isinstance(real, type) and real.__flags__ & (1 << 10)  # Py_TPFLAGS_BASETYPE

        def call(cls: type, *args: Any, **kwargs: Any) -> Any:
            return make(real, *args, **kwargs) if cls is stand_in else type.__call__(cls, *args, **kwargs)

        def is_subclass(cls: type, other: type) -> bool:
            return issubclass(other, kinds) if cls is stand_in else type.__subclasscheck__(cls, other)

        methods = {
            "__call__": call,
            "__subclasscheck__": is_subclass,
            "__instancecheck__": lambda cls, value: is_subclass(cls, type(value)),
        }
        meta = type("StandIn", (type(real) if can_subclass else type,), methods)
        stand_in: type = meta(name, (real,) if can_subclass else (), {"__module__": module.__name__})
        self.set(module, name, stand_in)
