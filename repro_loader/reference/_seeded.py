"""Datasets whose randomness belongs to the sample, not to the process that loads it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from ._arguments import integer, is_map_style, length, mismatch, require_callable, require_iterable
from ._epoch import SharedEpoch
from ._generators import KeyPart, preserved_outside_workers, seed_globals
from ._ranks import resolve_rank, worker_and_count
from ._source import Passes

T = TypeVar("T")


class SeededDataset(Dataset[T]):
    """Make a sample's randomness a function of ``(seed, epoch, index)`` alone.

    The global generators of ``random``, NumPy and torch (CPU) are seeded before each sample, and put back
    afterwards unless this is a worker. Generators that the dataset owns are out of reach. A sampler that repeats
    an index may yield ``(index, occurrence)`` so that the repeats draw differently; a bare index is occurrence 0.
    """

    def __init__(self, dataset: Dataset[T] | Any, *, seed: int = 0) -> None:
        if not is_map_style(dataset):
            raise TypeError(mismatch("dataset", dataset, "map-style (SeededStream takes iterables)"))
        self.dataset = dataset
        self.seed = integer("seed", seed)
        self._epoch = SharedEpoch()

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating. It reaches persistent workers, and the wrapped dataset in them."""
        self._epoch.set(epoch, self.dataset)

    def __len__(self) -> int:
        return length("dataset", self.dataset)

    def __getitem__(self, index: int | tuple[int, int]) -> T:
        occurrence = 0
        if isinstance(index, tuple):
            if len(index) != 2:
                raise TypeError(mismatch("index", index, "an integer or (index, occurrence)"))
            index, occurrence = index
            occurrence = integer("occurrence", occurrence, 0)
        index = integer("index", index)
        position = index + len(self) if index < 0 else index
        with preserved_outside_workers():
            seed_globals("sample", self.seed, self._epoch.catch_up(self.dataset), position, occurrence)
            sample: T = self.dataset[index]
        return sample


class SeededStream(IterableDataset[Any]):
    """Seed the global generators before each item of an iterable, as ``SeededDataset`` does before each sample.

    A stream has no indices, so an item's draws are a function of ``(seed, epoch, rank, worker, position)``. There
    are two ways to make them independent of the rank and worker count:

    - Put the random part in ``transform`` and name each item with ``key`` (an integer, string, bytes or a tuple of
      those). ``transform(item)`` then draws from ``(seed, epoch, key(item))``.
    - Pass ``sharded=False`` for a stream that every reader reads whole, and shard afterwards. All readers then
      draw alike, which is also what a shuffle before sharding needs.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        transform: Callable[[Any], Any] | None = None,
        *,
        seed: int = 0,
        key: Callable[[Any], Any] | None = None,
        sharded: bool = True,
        rank: int | None = None,
    ) -> None:
        require_iterable("stream", stream)
        if transform is not None:
            require_callable("transform", transform)
        if key is not None:
            require_callable("key", key)
            if transform is None:
                raise ValueError("key seeds the transform, but got transform=None")
        self.stream = stream
        self.transform = transform
        self.seed = integer("seed", seed)
        self.key = key
        self.sharded = sharded
        self.rank = resolve_rank(rank)
        self._epoch = SharedEpoch()
        self._passes = Passes("stream")

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating. It reaches persistent workers, and the wrapped stream in them."""
        self._epoch.set(epoch, self.stream)

    def __len__(self) -> int:
        return length("stream", self.stream)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch.catch_up(self.stream)
        reader = (self.rank, worker_and_count()[0]) if self.sharded else ()
        with preserved_outside_workers():
            seed_globals("stream start", self.seed, epoch, reader)
            items = self._passes.begin(self.stream)
        for position in itertools.count():
            with preserved_outside_workers():
                seed_globals("stream item", self.seed, epoch, reader, position)
                try:
                    item = next(items)
                except StopIteration:
                    return
                if self.key is not None:
                    seed_globals("keyed item", self.seed, epoch, _plain_key(self.key(item)))
                if self.transform is not None:
                    item = self.transform(item)
            yield item


def _plain_key(key: Any) -> KeyPart:
    """Reduce to builtin types, whose text form holds no address and does not change with a library's version."""
    if isinstance(key, str):
        return str(key)
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    try:
        return operator.index(key)
    except TypeError:
        raise TypeError(mismatch("key(item)", key, "an integer, string, bytes or a tuple of those")) from None
