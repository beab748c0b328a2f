"""A dataset that is read by one holder of a lock at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from .._arguments import is_map_style, mismatch
from .._epochs.clock import Epoch
from .._lock import SharedLock
from .._parts import lend_state
from .._streams.wrapper import StreamWrapper
from .wrapper import MapWrapper

T = TypeVar("T")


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
