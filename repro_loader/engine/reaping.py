"""End the processes of a run, by id, including those that the user's code started and abandoned."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Collection
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# These remove leftover semaphores and shared memory once their clients are gone, and then exit by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANER_SECONDS = 3


def adopt_orphans() -> None:
    """Have descendants whose parent dies become our children, so that they can still be found."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(spared: Collection[int] = ()) -> list[psutil.Process]:
    """Return this process's descendants, except the children in `spared` and theirs."""
    found = []
    for child in psutil.Process().children():
        if child.pid not in spared:
            with suppress(psutil.Error):
                found += [child, *child.children(recursive=True)]
    return found


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False


def end_descendants(spared: Collection[int] = ()) -> None:
    patient = True
    while remaining := descendants(spared):  # again and again, since one may fork while we work
        cleaners = list(filter(_is_cleaner, remaining)) if patient else []
        if len(cleaners) == len(remaining):
            psutil.wait_procs(cleaners, timeout=_CLEANER_SECONDS)
            patient = False
        victims = [process for process in remaining if process not in cleaners]
        for process in victims:
            with suppress(psutil.Error):
                process.kill()
        for process in victims:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
