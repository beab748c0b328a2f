"""Carry closures, local classes and instances from the host to the ranks, and local definitions on to workers.

Only the harness's own transport uses cloudpickle. The user's dataset meets ordinary pickling, as in training.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any

import cloudpickle

from repro_loader.errors import UsageError
from repro_loader.history.values.fields import is_a
from repro_loader.launch.targets.modules import ModuleFiles
from repro_loader.recording.callsite import origin_of

# After `from random import uniform`, a function carried by value would take a copy that no seeding reaches.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def _from_module(module: str, name: str) -> Any:
    return attrgetter(name)(__import__(module, fromlist=[name]))


def _shared(tensor: Any) -> Any:
    return tensor.share_memory_()


def _refer_weakly(value: Any) -> Any:
    """A reference that was dead is dead again, since nothing else holds the new set."""
    return weakref.ref(set() if value is None else value)


def _code_from_file(build: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return build(*arguments).replace(co_filename=filename)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, files: ModuleFiles) -> None:
        super().__init__(file)
        self._files = files
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        for module, name in _GLOBAL_GENERATORS:
            if module in sys.modules and value is getattr(sys.modules[module], name, None):
                return _from_module, (module, name)
        if is_a(value, "torch", "Tensor") and value.is_cpu and not value.is_sparse and value.is_shared():
            return _shared, (value.detach().clone(),)
        if type(value) is weakref.ref:
            return _refer_weakly, (value(),)
        if isinstance(value, types.CodeType):  # cloudpickle leaves out the file's name, which findings need
            build, arguments = self.dispatch_table[types.CodeType](value)
            return _code_from_file, (build, arguments, value.co_filename)
        recipe = super().reducer_override(value)
        if isinstance(value, (type, types.FunctionType)) and origin_of(value) == "user":
            module = value.__module__ or "__main__"
            if module in sys.modules and module != "__main__" and not module.startswith("repro_loader."):
                self._files.remember(module)
            if recipe is not NotImplemented and value.__name__ != "<lambda>":
                self.definitions.append(value)
        return recipe


@dataclass
class Cargo:
    """Live objects, pickled."""

    objects: bytes
    definitions: bytes  # the named classes and functions among them that travel by value

    @classmethod
    def pack(cls, objects: dict[str, Any], files: ModuleFiles) -> Cargo:
        def dump(value: Any) -> tuple[bytes, list[Any]]:
            packer = _Packer(buffer := io.BytesIO(), files)
            packer.dump(value)
            packer.dump(definitions := packer.definitions[:])  # through the same memo, so they stay the same objects
            return buffer.getvalue(), definitions

        try:
            packed, definitions = dump(objects)
        except Exception as error:  # a `__getstate__` may raise anything
            raise UsageError(
                f"the target cannot be sent to the ranks ({type(error).__name__}: {error}); "
                "pass a function that builds it, and make shared locks with setup= or env.lock()"
            ) from error
        return cls(packed, dump(definitions)[0] if definitions else b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return Cargo, (self.objects, self.definitions)  # without what has been unpacked

    @functools.cached_property
    def unpacked(self) -> dict[str, Any]:
        unpickler = pickle.Unpickler(io.BytesIO(self.objects))
        objects: dict[str, Any] = unpickler.load()
        _use(unpickler.load())
        return objects


_definitions: list[Any] = []
_packed_definitions = b""


def _use(definitions: list[Any]) -> None:
    """Let `multiprocessing` refer to these definitions by number, as it would refer to importable ones by name."""
    _definitions[:] = definitions
    numbers = {id(value): number for number, value in enumerate(definitions)}

    def reducer_override(pickler: Any, value: Any) -> Any:
        return (_definition, (numbers[id(value)],)) if id(value) in numbers else NotImplemented

    if definitions:
        ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


def _definition(number: int) -> Any:
    if not _definitions:
        _use(pickle.loads(_packed_definitions))
    return _definitions[number]


@dataclass
class Definitions:
    """Unpickled in a spawned worker, it makes the carried definitions available there."""

    packed: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.packed,)


def _receive(packed: bytes) -> Definitions:
    global _packed_definitions
    _packed_definitions = packed
    return Definitions(packed)
