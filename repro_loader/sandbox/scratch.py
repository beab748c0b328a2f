"""The folder that holds all that a server's runs leave behind."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "repro-loader-"
_CLAIMED = "claimed"  # an empty file, made once the folder's owner holds its lock


class Scratch:
    """Its owner holds a lock on it, so that a later one can tell the folder of a killed owner and remove it."""

    def __init__(self, parent: str) -> None:
        for mark in Path(parent).glob(f"{_PREFIX}*/{_CLAIMED}"):
            if (lock := _try_to_lock(mark.parent)) is not None:
                remove_tree(mark.parent)
                os.close(lock)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
        self._lock = _try_to_lock(self.path)
        if self._lock is not None:
            (self.path / _CLAIMED).touch()

    def let_go(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _try_to_lock(folder: Path) -> int | None:
    """Return a descriptor that holds the lock."""
    if sys.platform == "win32":
        return None
    import fcntl

    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        with suppress(OSError):
            if os.fstat(descriptor).st_uid == os.geteuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
        os.close(descriptor)
    return None


def remove_tree(folder: str | Path) -> None:
    """This also removes folders that deny their owner access, such as those in which an overlay works."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
