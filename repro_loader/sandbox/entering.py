"""Find the best way that this system allows, and put a process into its sandbox that way."""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
import tempfile
from collections.abc import Callable

from repro_loader.sandbox import landlock, linux, overlay
from repro_loader.sandbox.model import Sandbox, Way
from repro_loader.sandbox.scratch import remove_tree
from repro_loader.settings.platform import CAN_FORK

_TRIAL_SECONDS = 10  # A network file system may not answer.

_verdicts: dict[tuple[Way, str, bool], bool] = {}


def with_the_best_way(sandbox: Sandbox) -> Sandbox:
    """Drop the ways that do not work here from the front. The process must have no other thread."""
    while True:
        key = (sandbox.way, sandbox.project, sandbox.is_real(sandbox.project))
        if key not in _verdicts:
            _verdicts[key] = _works(sandbox)
        if _verdicts[key]:
            return sandbox
        sandbox = dataclasses.replace(sandbox, ways=sandbox.ways[1:])


def enter(sandbox: Sandbox, *, joins: bool = False, on_end: Callable[[int], object] = os._exit) -> None:
    """`joins` says that another process enters too, and makes the view that the two share.

    Under a supervisor this returns in a child, and the process that called gets the child's exit code in `on_end`.
    """
    os.makedirs(sandbox.changes, exist_ok=True)
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"  # No later run would find it.
    if sandbox.way is Way.OVERLAY:
        (overlay.join if joins else overlay.enter)(sandbox)
    elif sandbox.way is Way.SUPERVISOR:
        from repro_loader.sandbox.supervisor.serving import go_on_under_a_supervisor

        # This refuses whatever the supervisor does not hear of, or gets wrong.
        if landlock.version() >= landlock.ALLOWS_MOVES:
            landlock.restrict_writes_to(sandbox.real)
        go_on_under_a_supervisor(sandbox, on_end)
    else:
        use_temporary_folder(os.path.join(sandbox.folder, "tmp"))
        if sandbox.way is Way.LANDLOCK:
            landlock.restrict_writes_to(sandbox.real)


def use_temporary_folder(folder: str) -> None:
    """`SharedLock` ignores `$TMPDIR`, so it is told by itself."""
    os.makedirs(folder, exist_ok=True)
    os.environ["TMPDIR"] = os.environ["REPRO_LOADER_LOCKS"] = tempfile.tempdir = folder


def changes_nothing(work: Callable[[], object], sandbox: Sandbox) -> bool:
    """Do `work` in a child, in the sandbox. Return whether it got to its end there and left no file changed."""
    os.makedirs(sandbox.folder)
    if not (child := os.fork()):
        try:
            signal.alarm(_TRIAL_SECONDS)
            enter(sandbox)
            signal.alarm(0)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    is_clean = os.waitpid(child, 0)[1] == 0 and not any(sandbox.changed_files())
    remove_tree(sandbox.folder)
    return is_clean


def _works(sandbox: Sandbox) -> bool:
    if not sandbox.way.has_a_view:
        return sandbox.way is Way.UNENFORCED or (linux.IS_KNOWN and landlock.version() > 0)
    if not (linux.IS_KNOWN and CAN_FORK):
        return False
    usual = [os.path.realpath(tempfile.gettempdir()), sandbox.project]
    usual = [folder for folder in usual if os.access(folder, os.W_OK) and not sandbox.is_real(folder)]
    # Kernels, security modules and container runtimes each have their own conditions, so only a trial can tell.
    trial = dataclasses.replace(sandbox, folder=f"{sandbox.folder}-trial-{os.getpid()}")
    return changes_nothing(lambda: _write_in(usual), trial)


def _write_in(folders: list[str]) -> None:
    signal.alarm(_TRIAL_SECONDS)
    for folder in folders:
        with tempfile.TemporaryDirectory(dir=folder) as made:
            os.chdir(made)
            os.close(os.open("file", os.O_CREAT | os.O_WRONLY))
            if os.listdir() != ["file"]:
                raise OSError("the view does not show what was written")
