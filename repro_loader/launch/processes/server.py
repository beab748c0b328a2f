"""The warm server: it imports torch once, and keeps a launcher forked from itself. It does no tensor work."""

from __future__ import annotations

import gc
import importlib
import linecache
import os
import select
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from typing import Any, NoReturn

from repro_loader.launch.processes.messages import Broken, Lost
from repro_loader.sandbox.scratch import remove_tree
from repro_loader.settings.platform import CAN_FORK

_OVER = 4  # a launcher's exit status when there is nothing more to serve
_CLEAN_UP_SECONDS = 5
_TICK = 0.2
# Every run would import these, one after another.
_LAZY_MODULES = ("filelock", "hmac", "secrets", "numpy.random._pickle", "numpy.ma")
_OWN_MODULES = ("repro_loader.api", "repro_loader.discovery.copies", "repro_loader.discovery.finalizers")
_LAZY_MULTIPROCESSING = ("heap", "popen_fork", "queues", "resource_sharer", "sharedctypes", "synchronize")
# `torch.manual_seed` formats its stack, and so reads the source of these modules.
_ON_THE_STACK = ("repro_loader.launch", "repro_loader.recording", "multiprocessing", "torch.utils.data")
_SEEDED = ("torch.random", "torch.cuda", "torch.cuda.random", "torch.xpu", "torch.xpu.random", "torch.mtia")


def main() -> NoReturn:
    kind = getattr(connection, "PipeConnection", connection.Connection)  # the first is Windows's
    host, scratch = kind(int(sys.argv.pop(1))), Path(sys.argv.pop(1))
    try:
        _reporting_to(host, lambda: _serve(host, scratch))
    finally:
        remove_tree(scratch)
        os._exit(0)  # unloading torch takes half a second


def _reporting_to(host: Any, work: Callable[[], None]) -> int:
    """Return an exit status."""
    try:
        work()
    except (EOFError, ConnectionError):  # the host is gone
        return _OVER
    except BaseException:
        with suppress(ConnectionError):
            host.send(Broken(traceback.format_exc()))
        return _OVER
    return 0


def _serve(host: Any, scratch: Path) -> None:
    gc.disable()  # collections during the import only find that everything is alive
    from repro_loader.launch.processes import reaping
    from repro_loader.launch.processes.forking import settle_memory
    from repro_loader.launch.processes.launcher import Launcher

    _warm_up()
    settle_memory()
    gc.enable()
    while not CAN_FORK:
        Launcher(host, scratch).serve()
    reaping.adopt_orphans()
    while True:
        gone, alive = os.pipe()
        if not (launcher := os.fork()):
            os._exit(_reporting_to(host, Launcher(host, scratch).serve))
        os.close(alive)
        status = _wait_for(launcher, gone)
        os.close(gone)
        reaping.end_descendants()
        if status == _OVER:
            return
        if status:
            host.send(Lost(f"its launcher {reaping.describe_exit(status)}"))


def _warm_up() -> None:
    """Do once what each rank and each worker would otherwise do for the first time."""
    from torch.autograd.profiler import record_function

    from repro_loader.patching import index_aliases

    for name in (*_LAZY_MODULES, *_OWN_MODULES, *(f"multiprocessing.{name}" for name in _LAZY_MULTIPROCESSING)):
        importlib.import_module(name)
    if sys.platform == "linux":
        importlib.import_module("repro_loader.sandbox.supervisor.serving")
    index_aliases()
    with record_function("warm-up"):  # A loader enters one for each batch.
        pass
    for name, module in list(sys.modules.items()):
        if name.startswith(_ON_THE_STACK) or name in _SEEDED:
            linecache.getlines(getattr(module, "__file__", None) or "")


def _wait_for(launcher: int, gone: int) -> int:
    """Return the launcher's exit status. Standard input closes with the host, which a stuck launcher would miss."""
    while True:
        ready = select.select([gone, 0], [], [], _TICK)[0]
        if 0 in ready:
            select.select([gone], [], [], _CLEAN_UP_SECONDS)
            return _OVER
        pid, status = os.waitpid(launcher, 0 if ready else os.WNOHANG)  # its orphans may be holding `gone` open
        if pid:
            return os.waitstatus_to_exitcode(status)
