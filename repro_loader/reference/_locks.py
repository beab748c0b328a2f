"""One named lock for every process on a host, and a dataset that is read under a lock."""

from __future__ import annotations

import hashlib
import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import filelock
from torch.utils.data import Dataset, IterableDataset

from ._arguments import is_map_style, mismatch, seconds
from ._datasets.wrapper import MapWrapper
from ._epochs.clock import Epoch
from ._parts import lend_state
from ._streams.wrapper import StreamWrapper

# Short, because a sample's read often takes about a millisecond and the lock sits idle until someone polls.
_POLL_SECONDS = 0.002
# Keyed by process, thread and path, so that neither a forked child nor another thread appears to be the holder,
# and two objects with one name are one lock.
_held: dict[tuple[int, int, Path], filelock.BaseFileLock] = {}
T = TypeVar("T")


def _drop_inherited_locks() -> None:
    """Older releases of filelock leave a child its parent's descriptor, which would keep a killed holder's lock."""
    for lock in _held.values():
        if lock.is_locked:
            context: Any = lock._context
            os.close(context.lock_file_fd)
            context.lock_file_fd = None
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


def _folder_of_the_host() -> str:
    """Schedulers give each task a `$TMPDIR` of its own, where each would take a lock of its own."""
    usual = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return os.environ.get("REPRO_LOADER_LOCKS") or usual


class SharedLock:
    """A lock shared by all threads and processes of this user on this host that give the same ``name``.

    It is the operating system's lock on a file in ``directory`` (by default ``/tmp``), so the processes
    need no common parent, and a killed holder releases it. A child forked while it is held does not hold it.
    It is not reentrant, and waiters are served in no particular order. ``timeout=None`` waits for ever.
    """

    def __init__(
        self, name: str, *, timeout: float | None = 600.0, directory: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(mismatch("name", name, "a string"))
        if not name:
            raise ValueError(mismatch("name", name, "a non-empty string"))
        folder = Path(_folder_of_the_host() if directory is None else directory).resolve()
        if not folder.is_dir():
            raise ValueError(mismatch("directory", directory, "an existing directory"))
        self.name = name
        self.timeout = seconds("timeout", timeout)
        # Another user's file could not be opened. Windows has a temporary directory for each user already.
        user = os.getuid() if hasattr(os, "getuid") else 0
        self.path = (
            folder / f"repro-loader-{user}-{hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()}.lock"
        )

    def acquire(self) -> None:
        """Wait for the lock; raise ``TimeoutError`` after ``timeout`` seconds."""
        if self._holder() in _held:
            raise RuntimeError(f"{self!r} is not reentrant, and this thread already holds it")
        lock = filelock.FileLock(self.path, thread_local=False)
        try:
            lock.acquire(timeout=-1 if math.isinf(self.timeout) else self.timeout, poll_interval=_POLL_SECONDS)
        except filelock.Timeout:
            raise TimeoutError(f"{self!r} was still held after timeout={self.timeout:g} s ({self.path})") from None
        _held[self._holder()] = lock

    def release(self) -> None:
        lock = _held.pop(self._holder(), None)
        if lock is None:
            raise RuntimeError(f"{self!r} cannot be released: this thread does not hold it")
        lock.release()

    def __enter__(self) -> SharedLock:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"SharedLock({self.name!r})"

    def _holder(self) -> tuple[int, int, Path]:
        return os.getpid(), threading.get_ident(), self.path


class LockedDataset(MapWrapper[T]):
    """Hold ``lock`` while each sample of ``dataset`` is read, or each batch if it has ``__getitems__``.

    ``lock`` is the name of a ``SharedLock``, or any reusable context manager. Wrapping an iterable gives an
    ``IterableDataset``, which holds the lock while it opens the stream and while it takes each item.
    """

    _WRAPS = "dataset"
    _HANDS_BATCHES_ON = True

    def __new__(cls, dataset: Any = None, *args: Any, **kwargs: Any) -> LockedDataset[T]:
        # DataLoader tells the two kinds of dataset apart by their class.
        is_stream = cls is LockedDataset and isinstance(dataset, Iterable) and not is_map_style(dataset)
        return object.__new__(_LockedStream if is_stream else cls)

    def __init__(self, dataset: Dataset[T] | Any, lock: str | AbstractContextManager[Any]) -> None:
        if not is_map_style(dataset) and not isinstance(dataset, Iterable):
            raise TypeError(mismatch("dataset", dataset, "map-style or iterable"))
        if not isinstance(lock, str | AbstractContextManager):
            raise TypeError(mismatch("lock", lock, "a name or a context manager"))
        super().__init__(None)
        self.dataset: Any = dataset
        self.lock: AbstractContextManager[Any] = SharedLock(lock) if isinstance(lock, str) else lock
        if is_map_style(dataset):
            lend_state(dataset, self)

    def _read(self, index: Any, epoch: int) -> Any:
        with self.lock:
            return self.dataset[index]

    def _read_batch(self, indices: list[Any], epoch: int) -> Any:
        with self.lock:
            return self.dataset.__getitems__(indices)


class _LockedStream(LockedDataset[T], StreamWrapper, IterableDataset[T]):
    def _items(self, epoch: Epoch) -> Iterator[T]:
        with self.lock:
            items = iter(self._open())
        while True:
            with self.lock:
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
