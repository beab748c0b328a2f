"""The warm server: it imports torch once, and forks a launcher for each target. It does no tensor work."""

from __future__ import annotations

import gc
import importlib
import os
import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

CLOSED = "closed"
BROKEN = "broken"

_UNSAFE = 3  # a launcher's exit status
# Every run would import these, one after another.
_LAZY_MODULES = ("filelock", "hmac", "secrets", "numpy.random._pickle", "numpy.ma")
_LAZY_MULTIPROCESSING = ("heap", "popen_fork", "queues", "resource_sharer", "sharedctypes", "synchronize")


def main() -> None:
    host, scratch = Connection(int(sys.argv.pop(1))), Path(sys.argv.pop(1))
    try:
        _serve(host, scratch)
    except (EOFError, ConnectionError):  # the host is gone
        pass
    except BaseException:
        host.send((BROKEN, traceback.format_exc()))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # unloading torch takes half a second


def _serve(host: Connection, scratch: Path) -> None:
    gc.disable()  # collections during the import only find that everything is alive
    from repro_loader.engine import launcher, leader, reaping

    for name in (*_LAZY_MODULES, *(f"multiprocessing.{name}" for name in _LAZY_MULTIPROCESSING)):
        importlib.import_module(name)
    gc.freeze()  # a collection in a forked child would copy every page
    gc.enable()
    reaping.adopt_orphans()
    while True:
        job, libraries = host.recv()
        status = _UNSAFE
        while status == _UNSAFE:
            if not (child := os.fork()):
                try:
                    if not launcher.prepare(job, libraries) and libraries:
                        os._exit(_UNSAFE)
                    launcher.Launcher(host, job, scratch).serve()
                except (EOFError, ConnectionError):
                    pass
                except BaseException:
                    host.send((BROKEN, traceback.format_exc()))
                finally:
                    os._exit(0)
            status, libraries = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), []
        reaping.end_descendants()
        host.send((BROKEN, f"its launcher {leader.describe_exit(status)}") if status else (CLOSED,))
