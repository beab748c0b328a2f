"""Learn which libraries a target imports, and which of them can be imported once, before the ranks are forked.

One that takes on something of the importing process cannot: a variable of `torchrun`, a thread or a semaphore. Nor can
one that writes to the project, since the launcher has no sandbox.
"""

from __future__ import annotations

import _thread
import builtins
import os
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import synchronize
from traceback import walk_stack
from typing import Any

import numpy.random

from repro_loader.history.events import Imports, Library
from repro_loader.patching import Patches, before
from repro_loader.recording.callsite import callers, first_caller, origin, origin_of, reader_of_a_variable
from repro_loader.recording.context import emit, here
from repro_loader.recording.files.writes import AUDITED, writes_of
from repro_loader.sandbox.model import is_within
from repro_loader.settings.platform import CAN_FORK

TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_RANK", "MASTER_PORT")

# These store the rank when they are imported. Lightning takes seconds to import, so each rank corrects it instead.
_KEEPING_THE_RANK = (
    "lightning.fabric.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
    "torchmetrics.utilities.prints",
)

_TICK = 0.05
# An import that lasts this many ticks is left to the launcher. Code outside the project that is not installed either
# may still be the user's, whose import should be watched in every rank, so it takes more to count as a library.
_SLOW_TICKS, _SLOW_TICKS_IF_NOT_INSTALLED = 4, 20


def tell_preloaded_libraries(rank: int) -> None:
    for module in filter(None, map(sys.modules.get, _KEEPING_THE_RANK)):
        module.rank_zero_only.rank = rank


def _package(module: str) -> str:
    return module.partition(".")[0]


class _ListedName(str):
    """A variable's name that came from listing them all. Copying the environment is no question about the rank."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _SafetyWatch(Patches):
    def __init__(self, on_unsafe: Callable[[], None]) -> None:
        super().__init__()
        self._on_unsafe = on_unsafe
        self.wrap(type(os.environ), "__getitem__", before(self._note_variable))
        self.wrap(type(os.environ), "__iter__", lambda original, variables: map(_ListedName, original(variables)))
        for owner, name in ((threading.Thread, "start"), (synchronize.SemLock, "__init__")):
            self.wrap(owner, name, before(lambda *args, **kwargs: on_unsafe()))
        self._project = [os.getcwd()]
        self.listen(AUDITED, self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        with suppress(OSError, ValueError):
            paths = [write.path for write in writes_of(event, args) if "__pycache__" not in write.path]
            if any(is_within(path, self._project) for path in paths):
                self._on_unsafe()

    def _note_variable(self, variables: Any, key: str) -> None:
        if key in TORCHRUN_VARIABLES and not isinstance(key, _ListedName):
            frame = reader_of_a_variable()
            if not frame or frame.f_globals.get("__name__") not in _KEEPING_THE_RANK:
                self._on_unsafe()


class EarlyImports(_SafetyWatch):
    """Watches the launcher's imports. `unseeded` gets the generators that each rank must give entropy of its own."""

    def __init__(self, on_unsafe: Callable[[], None]) -> None:
        super().__init__(on_unsafe)
        self.unseeded: list[Any] = []
        self._collecting = True
        self.callback(setattr, self, "_collecting", False)  # a library may have kept one of the stand-ins
        self.wrap(numpy.random, "default_rng", self._make_generator)
        self.wrap_class(numpy.random, "RandomState", self._make_generator)
        self.wrap(random.Random, "seed", self._seed_generator)

    def _make_generator(self, original: Any, seed: Any = None) -> Any:
        generator = original(seed)
        if seed is None and self._collecting:
            self.unseeded.append(generator)
        return generator

    def _seed_generator(self, original: Any, generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> None:
        original(generator, a, *args, **kwargs)
        if a is None:
            self.unseeded.append(generator)


class _RankImports(_SafetyWatch):
    """Also an import finder, which finds nothing."""

    def __init__(self) -> None:
        super().__init__(self._blame_importing_library)
        self._unsafe_packages: set[str] = set()
        self._imported: dict[str, dict[str, str]] = {}
        self._importers: dict[str, set[str]] = defaultdict(set)
        self._variables = dict(os.environ)
        self._seconds = self._depth = 0.0
        self.wrap(builtins, "__import__", self._import)
        sys.meta_path.insert(0, self)
        self.callback(sys.meta_path.remove, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        frame = first_caller("importlib", "_frozen_importlib", "_frozen_importlib_external")
        changed = {}
        if frame and origin(frame.f_code.co_filename) == "user":  # settings such as HF_HUB_OFFLINE come first
            variables = set(os.environ) - set(TORCHRUN_VARIABLES)
            changed = {key: os.environ[key] for key in variables if self._variables.get(key) != os.environ[key]}
        self._imported.setdefault(name, changed)

    def _import(self, original: Any, name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        if name and globals:
            self._importers[_package(name)].add(_package(globals.get("__name__") or ""))
        began, self._depth = time.monotonic(), self._depth + 1
        try:
            return original(name, globals, *args, **kwargs)
        finally:
            self._depth -= 1
            self._seconds += 0 if self._depth else time.monotonic() - began

    def _blame_importing_library(self) -> None:
        importing = next((frame for frame in callers() if frame.f_code.co_name == "<module>"), None)
        if importing and importing.f_globals.get("__spec__") and origin(importing.f_code.co_filename) != "user":
            self._unsafe_packages.add(_package(importing.f_globals["__name__"]))

    def report(self, stopped_at: str = "") -> Imports:
        unsafe = list(self._unsafe_packages)
        for package in unsafe:
            unsafe += self._importers[package] - {*unsafe, "torch", *sys.stdlib_module_names}
        libraries = [
            Library(name, variables)
            for name, variables in list(self._imported.items())
            if name == stopped_at or (_package(name) not in unsafe and _is_installed(name))
        ]
        packages = {*map(_package, list(self._imported)), *list(self._importers)}
        are_all = here.iterating or not here.own_loop
        return Imports(libraries, self._seconds, stopped_at, sorted(filter(_is_installed, packages)), are_all)


def _is_installed(name: str) -> bool:
    module = sys.modules.get(name)
    return isinstance(module, type(sys)) and origin_of(module) in ("library", "torch", "python")


def _stop_at_slow_library(
    imports: Callable[[str], Imports], thread: int, over: threading.Event, unsafe: Collection[str], own: tuple[str, ...]
) -> None:
    """End the rank in the middle of a slow import, so that its time is spent once, in the launcher."""
    ticks: Counter[str] = Counter()
    while not over.wait(_TICK) and not here.iterating:
        frames = [frame for frame, _ in walk_stack(sys._current_frames()[thread])]
        loading = [
            (frame.f_globals["__name__"], frame.f_code.co_filename)
            for frame in frames
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")
        ]
        installed = [name for name, file in loading if origin(file) in ("library", "torch")]
        if installed:
            name, slow = installed[-1], _SLOW_TICKS
        elif loading and origin(loading[0][1]) == "user" and not loading[0][1].startswith(own) and len(loading) > 1:
            name, slow = loading[0][0], _SLOW_TICKS_IF_NOT_INSTALLED
        else:
            continue
        ticks[name] += 1
        if ticks[name] >= slow and name not in unsafe:
            emit(imports(name))
            os._exit(0)


@contextmanager
def reporting_imports(unsafe: Collection[str], own_folders: tuple[str, ...]) -> Iterator[None]:
    over = threading.Event()
    with _RankImports() as imports:
        arguments = (imports.report, threading.get_ident(), over, unsafe, own_folders)
        if CAN_FORK:  # not through `threading`, where the user's code and the census would see it
            _thread.start_new_thread(_stop_at_slow_library, arguments)
        try:
            yield
        finally:
            over.set()
        emit(imports.report())
