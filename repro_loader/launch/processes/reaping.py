"""End the processes of a run, by id, including those that the user's code started and abandoned."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from repro_loader.recording.resources.census import SHARED_MEMORY

_PR_SET_CHILD_SUBREAPER = 36
# These remove leftover semaphores and shared memory once their clients are gone, and then exit by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANER_SECONDS = 3


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}"


def adopt_orphans() -> None:
    """Have descendants whose parent dies become our children, so that they can still be found."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    """After `adopt_orphans`, this answers for all descendants, without the cost of listing the machine's processes."""
    if not psutil.LINUX:
        return True  # orphans would be out of sight
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def family_of(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def _descendants(spared: Collection[int | None]) -> list[psutil.Process]:
    """Return this process's descendants, except the children in `spared` and theirs."""
    if not spared:  # Each list of children costs a look at every process of the machine.
        return family_of(os.getpid())[1:] if has_children() else []
    return [each for child in psutil.Process().children() if child.pid not in spared for each in family_of(child.pid)]


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False


def end_descendants(spared: Collection[int | None] = (), also: Iterable[psutil.Process] = ()) -> None:
    """`also` are former descendants, for the platforms where orphans are not adopted."""
    _kill([process for process in also if not _is_cleaner(process)])
    patient = True
    while remaining := _descendants(spared):  # again and again, since one may fork while we work
        cleaners = list(filter(_is_cleaner, remaining)) if patient else []
        if len(cleaners) == len(remaining):
            psutil.wait_procs(cleaners, timeout=_CLEANER_SECONDS)
            patient = False
        _kill([process for process in remaining if process not in cleaners])


def end_and_let_cleaners_finish(processes: Collection[psutil.Process]) -> None:
    cleaners, deadline = list(filter(_is_cleaner, processes)), time.monotonic() + _CLEANER_SECONDS
    _kill([process for process in processes if process not in cleaners])
    while any(map(_is_cleaner, cleaners)) and time.monotonic() < deadline:  # One that has ended has no command line.
        time.sleep(0.002)


def _kill(victims: list[psutil.Process]) -> None:
    for process in victims:
        with suppress(psutil.Error):
            process.kill()  # psutil first makes sure that the id has not passed to another process
    for process in victims if os.name == "posix" else ():  # Windows would take the id for a handle
        with suppress(OSError):
            os.waitpid(process.pid, 0)
        # torch names a tensor's shared memory for a moment before it unlinks it.
        for segment in SHARED_MEMORY.glob(f"torch_{process.pid}_*"):
            with suppress(OSError):
                segment.unlink()
