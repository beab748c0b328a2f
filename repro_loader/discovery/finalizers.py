"""A copy owns nothing. Its files and connections are the test's, so the code that cleans them up must not run."""

from __future__ import annotations

import atexit
import types
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from repro_loader.patching import Patches
from repro_loader.recording.callsite import first_caller, is_users

_patches: list[Patches] = []  # They last as long as the process.


@dataclass
class Finalizers:
    """Unpickling this switches them off, in that process and in those that it forks."""

    classes: list[Any]

    @classmethod
    def of(cls, objects: Iterable[Any]) -> Finalizers:
        kinds = dict.fromkeys(map(type, objects))
        return cls([kind for kind in kinds if isinstance(getattr(kind, "__del__", None), types.FunctionType)])

    def __reduce__(self) -> tuple[Any, ...]:
        return _switch_off, (self.classes,)


def _switch_off(classes: list[Any]) -> Finalizers:
    for kind in classes:
        kind.__del__ = _do_nothing
    if not _patches:  # An object may register its clean-up again as it is unpickled, or a module as it is imported.
        _patches.append(patches := Patches())
        patches.wrap(atexit, "register", _register)
        patches.wrap(weakref.finalize, "__init__", _finalize)
    return Finalizers(classes)


def _do_nothing(instance: Any) -> None:
    return None


def _is_called_by_the_user() -> bool:
    return (frame := first_caller()) is not None and is_users(frame) and not _is_ours(frame)


def _is_ours(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("repro_loader.")


def _register(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function if _is_called_by_the_user() else original(function, *args, **kwargs)


def _finalize(original: Any, finalizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(finalizer, *args, **kwargs)
    if _is_called_by_the_user():
        finalizer.detach()
