"""The lock behind `env.lock`."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path


class RunLock:
    """One lock for every rank and worker of a run. Like `multiprocessing.Lock`, it blocks and is not reentrant."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[type[RunLock], tuple[Path]]:
        return RunLock, (self.path,)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        import fcntl  # not on every platform, and this module is imported on all

        # A descriptor of its own for each attempt, since copies of one descriptor would share the lock.
        descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600)
        patience = (math.inf if timeout is None else timeout) if block else 0
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if patience == math.inf else fcntl.LOCK_NB))
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    os.close(descriptor)
                    return False
                time.sleep(0.001)
            else:
                self._descriptor = descriptor
                return True

    def release(self) -> None:
        import fcntl

        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            raise ValueError(f"{self.path.name} was released by a process that does not hold it")
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
