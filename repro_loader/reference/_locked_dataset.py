"""A dataset that is read by one holder of a lock at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from ._arguments import is_map_style, length, mismatch
from ._epoch import SharedEpoch
from ._lock import SharedLock

T = TypeVar("T")


class LockedDataset(Dataset[T]):
    """Hold ``lock`` while each sample of ``dataset`` is read.

    ``lock`` is the name of a ``SharedLock``, or any reusable context manager. Wrapping an iterable gives an
    ``IterableDataset``, which holds the lock while it opens the stream and while it takes each item.
    """

    def __new__(cls, dataset: Any = None, *args: Any, **kwargs: Any) -> LockedDataset[T]:
        # DataLoader tells the two kinds of dataset apart by their class.
        is_stream = cls is LockedDataset and isinstance(dataset, Iterable) and not is_map_style(dataset)
        return object.__new__(_LockedStream if is_stream else cls)

    def __init__(self, dataset: Dataset[T] | Any, lock: str | AbstractContextManager[Any]) -> None:
        if not is_map_style(dataset) and not isinstance(dataset, Iterable):
            raise TypeError(mismatch("dataset", dataset, "map-style or iterable"))
        if not isinstance(lock, str | AbstractContextManager):
            raise TypeError(mismatch("lock", lock, "a name or a context manager"))
        self.dataset: Any = dataset
        self.lock: AbstractContextManager[Any] = SharedLock(lock) if isinstance(lock, str) else lock
        self._epoch = SharedEpoch()

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to the wrapped dataset, in persistent workers too."""
        self._epoch.set(epoch, self.dataset)

    def __len__(self) -> int:
        return length("dataset", self.dataset)

    def __getitem__(self, index: Any) -> T:
        self._epoch.catch_up(self.dataset)
        with self.lock:
            sample: T = self.dataset[index]
        return sample


class _LockedStream(LockedDataset[T], IterableDataset[T]):
    def __iter__(self) -> Iterator[T]:
        self._epoch.catch_up(self.dataset)
        with self.lock:
            items = iter(self.dataset)
        while True:
            with self.lock:
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item
