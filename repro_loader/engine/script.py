"""Run a training script as `__main__`, and stand between it and its loaders.

One run watches one loader at one place of use, where each pass is an epoch. The others are cut to a few batches.
"""

from __future__ import annotations

import itertools
import multiprocessing
import pkgutil
import sys
import threading
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from repro_loader.engine.drivers import Driver
from repro_loader.probes import loaders, torch_private
from repro_loader.probes.callsite import callers, location, origin
from repro_loader.probes.context import emit, emit_once, here
from repro_loader.probes.patching import Patches
from repro_loader.scenario.script import Script
from repro_loader.trace.events import Built, ScriptStopped, ScriptUse

_UNWATCHED_BATCHES = 2  # one batch alone is a peek, not a use
_MAX_PASSES = 200  # a script that counts steps would restart its shortened loader all but for ever


class _Enough(BaseException):
    """Leaves the script."""


def _own_stack() -> str:
    own = (location(frame) for frame in callers() if origin(frame.f_code.co_filename) == "user")
    return " < ".join(itertools.islice((site for site in own if not site.startswith("<")), 4))


class _Names:
    """Names loaders alike in every run. One that is built anew for each epoch keeps its name."""

    def __init__(self) -> None:
        self._sites: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._unused: Counter[str] = Counter()
        self._sizes: dict[tuple[str, int], list[int | None]] = defaultdict(list)

    def built(self, loader: DataLoader[Any]) -> None:
        site = _own_stack()
        self._sites[loader] = (site, self._unused[site])
        self._unused[site] += 1

    def of(self, loader: DataLoader[Any]) -> str:
        site, number = key = self._sites.get(loader, ("", 0))
        self._unused[site] = 0
        if (size := loaders.declared_length(loader.dataset)) not in self._sizes[key]:
            self._sizes[key].append(size)
        return f"{site}\n{number}.{self._sizes[key].index(size)}"


class ScriptRun:
    def __init__(self, script: Script, driver: Driver) -> None:
        self._script, self._driver, self._consumer = script, driver, driver.consumer
        self._names = _Names()
        self._passes: Counter[str] = Counter()
        self._cut_short = False
        self._loader_error: BaseException | None = None

    def run(self) -> None:
        emit(Built("script", adapted=True))
        here.own_loop = here.plain_loader = True
        self._consumer.keeps_batches = False  # a training step may change its batch in place
        with Patches() as patches:
            patches.set(loaders, "supervise", self._begin_pass)
            patches.wrap(DataLoader, "__init__", self._build_loader)
            patches.wrap(DataLoader, "__iter__", self._start_loader)
            try:
                self._execute()
            except _Enough:
                pass
            except (Exception, SystemExit) as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    if not self._cut_short or error is self._loader_error:
                        raise
                    emit(ScriptStopped(f"{type(error).__name__}: {error}"))  # we may have caused it
        self._end_pass(truncated=True)

    def _execute(self) -> None:
        path = Path(self._script.path).absolute()
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["__mp_main__"] = main  # the name under which spawned workers send back the script's classes
        main.__file__ = str(path)
        sys.argv = [self._script.path, *self._script.arguments]
        sys.path.insert(0, str(path.resolve().parent))
        # The scenario's start method is only the default, so that the script may still choose one.
        default: Any = pkgutil.resolve_name("multiprocessing.context:_default_context")
        default._default_context, default._actual_context = multiprocessing.get_context(here.scenario.start), None
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def _build_loader(self, original: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._names.built(loader)

    def _start_loader(self, original: Any, loader: DataLoader[Any]) -> Any:
        watched = self._script.use.startswith(f"{self._names.of(loader)}\n")
        torch_private.override_workers(loader, here.scenario.workers if watched else min(1, loader.num_workers))
        return original(loader)

    def _begin_pass(self, loader: DataLoader[Any], observe: Callable[[], loaders.Around]) -> loaders.Around:
        name = self._names.of(loader)
        use = f"{name}\n{_own_stack()}"
        number, self._passes[use] = self._passes[use], self._passes[use] + 1
        here.watching = self._script.use.startswith(f"{name}\n")
        if use == self._script.use:
            self._end_pass(truncated=True)  # the script left the last one early
            self._leave_if(number >= here.scenario.epochs)
            if number < here.scenario.epochs:
                self._driver.phase = "iterate"
                self._consumer.prepare_epoch(number)
                self._consumer.begin_epoch(loaders.declared_length(loader))
                inner = observe()
                return lambda advance: self._next_watched(inner, advance)
        self._leave_if(number >= _MAX_PASSES)
        steps = itertools.count(1)
        return lambda advance: self._next_unwatched(use, next(steps), advance)

    def _advance(self, advance: Callable[[], Any]) -> Any:
        try:
            return advance()
        except Exception as error:
            self._loader_error = error if not isinstance(error, StopIteration) else self._loader_error
            raise

    def _next_unwatched(self, use: str, step: int, advance: Callable[[], Any]) -> Any:
        if step == _UNWATCHED_BATCHES:
            emit_once(ScriptUse(use))
        if step > _UNWATCHED_BATCHES:
            self._cut_short = True
            raise StopIteration
        return self._advance(advance)

    def _next_watched(self, inner: loaders.Around, advance: Callable[[], Any]) -> Any:
        if self._consumer.in_epoch:
            try:
                batch = self._advance(lambda: inner(advance))
            except StopIteration:
                self._end_pass(truncated=False)
            else:
                if not self._consumer.full:
                    self._consumer.take(batch)
                    return batch
                self._cut_short = True
                self._end_pass(truncated=True)
        self._leave_if(here.epoch + 1 >= here.scenario.epochs)
        raise StopIteration

    def _end_pass(self, *, truncated: bool) -> None:
        self._consumer.truncated = truncated
        self._consumer.end_epoch()

    def _leave_if(self, done: bool) -> None:
        # Raised in a prefetching thread, it would leave the script waiting for that thread.
        if done and threading.current_thread() is threading.main_thread():
            raise _Enough
