"""Notice when a DataLoader, or one of any subclass, is built or iterated. This module never imports torch."""

from __future__ import annotations

import copy
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from repro_loader.probes.patching import Patches

_MODULE = "torch.utils.data"


class _Watched:
    """A method that tells a listener before it runs. A class that is pickled by value gets the original back."""

    def __init__(self, original: Any, listener: Callable[..., None]) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._listener = weakref.WeakMethod(listener)  # weak, so that a walk through a loader's code ends here

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if listener := self._listener():
            listener(*args)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._original,)


class Watcher:
    """Calls `on_built(loader)` while a constructor runs, and `on_iterated(loader)` before each pass."""

    def __init__(self, on_built: Callable[[Any], None], on_iterated: Callable[[Any], None]) -> None:
        self._on_built, self._on_iterated = on_built, on_iterated
        self._patches, self._pid = Patches(), os.getpid()

    def start(self) -> None:
        if _MODULE in sys.modules:
            self._watch(sys.modules[_MODULE].DataLoader)
        else:  # importing torch now would come before the suite's own settings, such as CUDA_VISIBLE_DEVICES
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._patches.close()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or (spec := PathFinder.find_spec(name, path)) is None:
            return None

        def execute(original: Any, module: Any) -> None:
            original(module)
            self._watch(module.DataLoader)

        source: Any = spec.loader
        source.exec_module = functools.partial(execute, source.exec_module)
        return spec

    def _watch(self, base: type) -> None:
        # Some subclasses never call the base's constructor, but all of them set `dataset`.
        self._patches.set(base, "__setattr__", _Watched(base.__setattr__, self._assigned))
        kinds = [base]
        for kind in kinds:
            kinds += kind.__subclasses__()
            self._watch_passes(kind)

    def _watch_passes(self, kind: type) -> None:
        owner = next(each for each in kind.__mro__ if "__iter__" in vars(each))
        if isinstance(method := vars(owner)["__iter__"], types.FunctionType):
            self._patches.set(owner, "__iter__", _Watched(method, self._iterated))

    def _assigned(self, loader: Any, name: str = "", *value: Any) -> None:
        if name == "dataset" and os.getpid() == self._pid:
            self._watch_passes(type(loader))
            self._on_built(loader)

    def _iterated(self, loader: Any, *args: Any) -> None:
        # A mixin's `__iter__` also serves classes that are no loaders.
        if os.getpid() == self._pid and hasattr(loader, "num_workers") and hasattr(loader, "dataset"):
            self._on_iterated(loader)
