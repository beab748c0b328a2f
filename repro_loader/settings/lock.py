"""The lock behind `env.lock`."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path


class RunLock:
    """One lock for every rank and worker of a run. Like `multiprocessing.Lock`, it blocks and is not reentrant."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unlock: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type[RunLock], tuple[Path]]:
        return RunLock, (self.path,)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        patience = math.inf if timeout is None else timeout
        unlock = _lock(self.path, patience if block else 0)
        self._unlock = unlock or self._unlock
        return unlock is not None

    def release(self) -> None:
        unlock, self._unlock = self._unlock, None
        if unlock is None:
            raise ValueError(f"{self.path.name} was released by a process that does not hold it")
        unlock()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


def _lock(path: Path, patience: float) -> Callable[[], None] | None:
    """Return what unlocks it again, or None if `patience` ran out."""
    if sys.platform == "win32":
        import filelock

        lock = filelock.FileLock(path, thread_local=False)
        try:
            lock.acquire(min(patience, 1e9), poll_interval=0.001, blocking=patience > 0)
        except filelock.Timeout:
            return None
        return lock.release

    import fcntl  # filelock would wait by polling, which lets one reader keep the lock from the others

    def unlock() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

    # A descriptor of its own for each attempt, since copies of one descriptor would share the lock.
    descriptor, deadline = os.open(path, os.O_CREAT | os.O_RDWR, 0o600), time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if patience == math.inf else fcntl.LOCK_NB))
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.001)
        else:
            return unlock
