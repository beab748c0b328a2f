"""Import libraries in the launcher, so that no rank has to."""

from __future__ import annotations

import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from repro_loader.history.events import Library
from repro_loader.launch.processes import reaping
from repro_loader.launch.processes.forking import settle_memory
from repro_loader.patching import index_aliases
from repro_loader.recording.callsite import origin, origin_of
from repro_loader.recording.devices.visibility import asking_nvml
from repro_loader.recording.files.imports import EarlyImports
from repro_loader.recording.randomness import generator_kinds
from repro_loader.recording.torch_private import has_lost_cuda_by_a_fork
from repro_loader.sandbox.entering import changes_nothing, with_the_best_way
from repro_loader.sandbox.model import Sandbox
from repro_loader.settings.platform import CAN_FORK

_UNSAFE = 3


class _Watchdog:
    """An import finder that finds nothing. SIGALRM ends the process if it is not asked for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def find_spec(self, *arguments: Any) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._seconds)


def _give_up() -> NoReturn:
    os._exit(_UNSAFE)


def _has_started_cuda() -> bool:
    """A mere query can start the driver, and only a forked child is told so."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return True
    if not CAN_FORK:
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    os._exit(has_lost_cuda_by_a_fork())


def preload(libraries: Sequence[Library], timeout: float, sandbox: Sandbox | None) -> bool:
    """Return whether another job could use the imports too. If forking is unsafe after them, the process exits."""
    wanted = [library for library in libraries if library.name not in sys.modules]
    if not wanted:
        return True
    # The launcher has no sandbox. Code that is not installed may build a dataset as it is imported.
    if sandbox and not all(_is_installed(name) for name, _ in wanted):
        sandbox = with_the_best_way(sandbox)
        if not (sandbox.way.has_a_view and changes_nothing(lambda: _import(wanted, timeout), sandbox)):
            _give_up()
    return _import(wanted, timeout)


def _is_installed(name: str) -> bool:
    package = name.partition(".")[0]
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec is None:
        return package not in sys.modules or origin_of(sys.modules[package]) != "user"
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    return all(origin(os.path.join(place, "")) != "user" for place in places)


def _import(wanted: Sequence[Library], timeout: float) -> bool:
    borrowed: dict[str, str | None] = {}
    sys.meta_path.insert(0, watchdog := _Watchdog(timeout))
    with asking_nvml(), EarlyImports(on_unsafe=_give_up) as imports:
        for name, variables in wanted:
            changes = {key: value for key, value in variables.items() if os.environ.get(key) != value}
            borrowed = {**{key: os.environ.get(key) for key in changes}, **borrowed}
            os.environ.update(changes)
            try:
                importlib.import_module(name)
            except BaseException:  # a rank will meet the same error, and report it
                _give_up()
    sys.meta_path.remove(watchdog)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if threading.active_count() > 1 or reaping.has_children() or _has_started_cuda():
        _give_up()
    for key, value in borrowed.items():  # the user's code sets them again, and may look first
        os.environ.pop(key, None)
        os.environ.update({} if value is None else {key: value})
    generator_kinds.seeded_by_the_os += imports.unseeded
    index_aliases()
    settle_memory()
    return not borrowed and all(origin_of(sys.modules.get(name)) != "user" for name, _ in wanted)
