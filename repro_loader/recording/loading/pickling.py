"""Try pickling what a spawned worker would be sent, and find the attribute that fails."""

from __future__ import annotations

import pickle
import types
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import DataLoader

from repro_loader.history.events import PickleTrial
from repro_loader.history.values.fields import is_a
from repro_loader.recording.context import emit_once
from repro_loader.recording.hooks import Probe
from repro_loader.recording.reach import parts
from repro_loader.recording.torch_private import start_method
from repro_loader.settings.perturbations import TryPickling

_WIDTH = 1000


class _Discard:
    def write(self, data: Any) -> int:
        return 0


class _TrialPickler(pickle.Pickler):
    """Ordinary pickling, except for what only `multiprocessing` can send and for what a trial would alter."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        # Tensors, sockets and shared ctypes have reducers of their own there; methods and partials must be entered.
        registered = kind in ForkingPickler._extra_reducers and not callable(value)  # type: ignore[attr-defined]
        numbers = is_a(value, "numpy", "ndarray") and not value.dtype.hasobject
        if registered or numbers or kind.__module__.startswith("multiprocessing."):
            return tuple, ()
        carried = getattr(ForkingPickler, "reducer_override", None)
        return carried(self, value) if carried else NotImplemented


def _error(value: Any) -> Exception | None:
    try:
        _TrialPickler(_Discard()).dump(value)
    except Exception as error:  # a `__getstate__` may raise anything
        return error
    return None


def _culprit(path: str, value: Any, error: Exception) -> tuple[str, Any]:
    """Descend to the innermost part that fails in the same way."""
    seen = {id(value)}
    while inner := next(
        (
            part
            for part in parts(path, value, _WIDTH)
            if id(part[1]) not in seen and repr(_error(part[1])) == repr(error)
        ),
        None,
    ):
        path, value = inner
        seen.add(id(value))
    return path, value


class PickleProbe(Probe):
    name = "pickling"
    wanted_by = TryPickling
    sees_later_epochs = False

    def pass_begins(self, loader: DataLoader[Any], sent: Mapping[str, Any]) -> None:
        insists_on_fork = loader.multiprocessing_context is not None and start_method(loader) == "fork"
        if not loader.num_workers or insists_on_fork:
            return
        for name, root in sent.items():
            if error := _error(root):
                path, value = _culprit(name, root, error)
                code = getattr(value, "__code__", None)
                site = f"{code.co_filename}:{code.co_firstlineno}" if isinstance(code, types.CodeType) else ""
                emit_once(PickleTrial(path, f"{type(error).__name__}: {error}", site))
                return
        emit_once(PickleTrial())
