"""Learn what the engine may do to go faster: import libraries before it forks, and do runs side by side."""

from __future__ import annotations

import builtins
import os
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.random

from repro_loader.probes.callsite import callers, first_caller, origin, origin_of
from repro_loader.probes.context import emit_once, heartbeat, here
from repro_loader.probes.patching import Patches
from repro_loader.trace.events import Footprint, SideEffect

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK", "MASTER_PORT")


def _package(module: str) -> str:
    return module.partition(".")[0]


class _ListedName(str):
    """A variable's name that came from listing them all. Copying the environment is no question about the rank."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class ImportWatch(Patches):
    """Notes imports, and which packages take on something of the importing process as they load.

    That is a launcher's variable or a thread. Importing those packages early would change the verdicts.
    """

    def __init__(self, *, early: bool = False) -> None:
        super().__init__()
        self._early = early
        self.unseeded: list[Any] = []  # with `early`: generators that each rank must give entropy of its own
        self.unsafe: set[str] = set()
        self._imported: dict[str, dict[str, str]] = {}
        self._importers: dict[str, set[str]] = defaultdict(set)
        self._variables = dict(os.environ)
        self._seconds = self._depth = 0.0

    def __enter__(self) -> ImportWatch:
        self.wrap(type(os.environ), "__getitem__", self._read_variable)
        self.wrap(type(os.environ), "__iter__", lambda original, variables: map(_ListedName, original(variables)))
        if self._early:
            self.wrap(numpy.random, "default_rng", self._make_generator)
            self.wrap_class(numpy.random, "RandomState", self._make_generator)
            self.wrap(random.Random, "seed", self._seed_generator)
        self.wrap(threading.Thread, "start", self._taint)
        self.wrap(builtins, "__import__", self._import)
        sys.meta_path.insert(0, self)
        self.callback(sys.meta_path.remove, self)
        return self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        frame = first_caller("importlib", "_frozen_importlib", "_frozen_importlib_external")
        changed = {}
        if frame and origin(frame.f_code.co_filename) == "user":  # settings such as HF_HUB_OFFLINE come first
            variables = set(os.environ) - set(LAUNCHER_VARIABLES)
            changed = {key: os.environ[key] for key in variables if self._variables.get(key) != os.environ[key]}
        self._imported.setdefault(name, changed)

    def _import(self, original: Any, name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        if name and globals:
            self._importers[_package(name)].add(_package(globals.get("__name__") or ""))
        began, self._depth = time.process_time(), self._depth + 1
        try:
            return original(name, globals, *args, **kwargs)
        finally:
            self._depth -= 1
            self._seconds += 0 if self._depth else time.process_time() - began

    def _read_variable(self, original: Any, variables: Any, key: str) -> Any:
        asked = key in LAUNCHER_VARIABLES and not isinstance(key, _ListedName)
        return self._taint(original, variables, key) if asked else original(variables, key)

    def _make_generator(self, original: Any, seed: Any = None) -> Any:
        generator = original(seed)
        if seed is None and self in sys.meta_path:
            self.unseeded.append(generator)
        return generator

    def _seed_generator(self, original: Any, generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        original(generator, a, *args, **kwargs)
        self.unseeded += [generator] * (a is None)

    def _taint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        importing = next((frame for frame in callers() if frame.f_code.co_name == "<module>"), None)
        if importing and importing.f_globals.get("__spec__") and origin(importing.f_code.co_filename) != "user":
            self.unsafe.add(_package(importing.f_globals["__name__"]))
        return original(*args, **kwargs)

    def footprint(self) -> Footprint:
        unsafe = list(self.unsafe)
        for package in unsafe:
            unsafe += self._importers[package] - {*unsafe, "torch", *sys.stdlib_module_names}
        libraries = [
            (name, variables)
            for name, variables in self._imported.items()
            if name in sys.modules and _package(name) not in unsafe and _is_library(sys.modules[name])
        ]
        return Footprint(libraries, self._seconds)


def _is_library(module: Any) -> bool:
    return isinstance(module, type(sys)) and origin_of(module) in ("library", "torch", "python")


@contextmanager
def watching_side_effects() -> Iterator[None]:
    watching = True
    own = (str(here.folder), "/dev/", "/proc/")

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "import" and watching:
            heartbeat()  # a slow import is not a hang
        elif event in ("open", "socket.connect", "socket.bind", "sqlite3.connect") and watching:
            if event == "open" and (isinstance(args[0], int) or not args[2] & (os.O_WRONLY | os.O_RDWR)):
                return
            frame = first_caller()
            inner = frame and frame.f_globals.get("__name__", "").startswith(("multiprocessing.", "importlib."))
            if not inner and not str(args[0]).startswith(own):
                emit_once(SideEffect())

    sys.addaudithook(audit)  # such a hook cannot be removed
    try:
        yield
    finally:
        watching = False
