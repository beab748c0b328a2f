"""Datasets whose randomness belongs to the sample, not to the process that loads it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from . import _frameworks
from ._arguments import integer, is_map_style, mismatch, require_callable, require_iterable
from ._batched_reads import may_pass_batches
from ._consumed_state import has_state, lend_state
from ._equal_seeds import SeededByPosition
from ._generators import KeyPart, ThreadCheck, next_draws, preserved_outside_workers, seed_globals
from ._ranks import HasRank
from ._stream_wrapper import StreamWrapper
from ._wrapper import Wrapper

T = TypeVar("T")

# While no epoch is known, so many samples are remembered in order to notice a second pass.
_MOST_REMEMBERED = 4096
# One sample that is read twice may just have been looked at before training.
_REPEATS_TO_WARN = 2


class SeededDataset(Wrapper, SeededByPosition, Dataset[T]):
    """Make a sample's randomness a function of ``(seed, epoch, index)`` alone.

    The global generators of ``random``, NumPy and torch (CPU) are seeded before each sample, and put back
    afterwards unless this is a worker. Generators that the dataset owns are out of reach. A sampler that repeats
    an index may yield ``(index, occurrence)`` so that the repeats draw differently; a bare index is occurrence 0.
    """

    _WRAPS = "dataset"

    def __init__(self, dataset: Dataset[T] | Any, *, seed: int = 0) -> None:
        if not is_map_style(dataset):
            raise TypeError(mismatch("dataset", dataset, "map-style (SeededStream takes iterables)"))
        super().__init__(draws=True)
        self.dataset = dataset
        self.seed = integer("seed", seed)
        self._check_thread = ThreadCheck(type(self).__name__)
        self._needs_single_reads = False
        self._read: set[tuple[int, int]] = set()
        self._read_again: set[tuple[int, int]] = set()
        if has_state(dataset):
            lend_state(dataset, self)

    def __getitem__(self, index: int | tuple[int, int]) -> T:
        index, name = self._parse(index)
        epoch = self._prepare_to_read([name])
        with preserved_outside_workers():
            return self._read_one(index, epoch, name)

    @property
    def __getitems__(self) -> Callable[[list[Any]], list[T]] | None:
        return self._read_batch if may_pass_batches(self, SeededDataset, self.dataset) else None

    def _read_batch(self, requests: list[Any]) -> list[T]:
        """Read the batch in one call if that draws nothing. One call cannot give each sample its own stream."""
        if not requests:
            return []
        indices, names = zip(*map(self._parse, requests), strict=True)
        epoch = self._prepare_to_read(names)
        with preserved_outside_workers():
            if not self._needs_single_reads:
                self._seed(epoch, names[-1])
                untouched = next_draws()
                self._seed(epoch, names[-1])
                samples = self.dataset.__getitems__(list(indices))  # type: ignore[union-attr]
                if next_draws() == untouched and type(samples) is list and len(samples) == len(indices):
                    # In a worker, the collate function goes on from the last sample's stream.
                    self._seed(epoch, names[-1])
                    return samples
                self._needs_single_reads = True
            return [self._read_one(index, epoch, name) for index, name in zip(indices, names, strict=True)]

    def _read_one(self, index: int, epoch: int, name: tuple[int, int]) -> T:
        self._seed(epoch, name)
        sample: T = self.dataset[index]
        return sample

    def _seed(self, epoch: int, name: tuple[int, int]) -> None:
        seed_globals("sample", self.seed, epoch, *name)

    def _parse(self, index: int | tuple[int, int]) -> tuple[int, tuple[int, int]]:
        """Return the index for the wrapped dataset, and the position and occurrence that name the sample."""
        if type(index) is int and index >= 0:
            return index, (index, 0)
        occurrence = 0
        if isinstance(index, tuple):
            if len(index) != 2:
                raise TypeError(mismatch("index", index, "an integer or (index, occurrence)"))
            index, occurrence = index
            occurrence = integer("occurrence", occurrence, 0)
        index = integer("index", index)
        return index, (index + len(self) if index < 0 else index, occurrence)

    def _prepare_to_read(self, names: Iterable[tuple[int, int]]) -> int:
        self._check_thread()
        if not self._seeds_were_compared and get_worker_info() is None:
            self._compare_seeds(_frameworks.outermost_dataset())
        epoch = self._epoch_to_read()
        if self._epoch.awaits_a_repeat:
            self._watch_for_repeats(names)
        return epoch

    def _watch_for_repeats(self, names: Iterable[tuple[int, int]]) -> None:
        for name in names:
            if name in self._read:
                self._read_again.add(name)
                if len(self._read_again) >= _REPEATS_TO_WARN:
                    self._epoch.note_repeat()
            elif len(self._read) < _MOST_REMEMBERED:
                self._read.add(name)

    def _before_workers_start(self, loader: Any) -> None:
        super()._before_workers_start(loader)
        self._compare_seeds(loader.dataset)
        # What the rank has looked at is no repeat in a worker.
        self._read.clear()


class SeededStream(StreamWrapper, SeededByPosition, HasRank, IterableDataset[Any]):
    """Seed the global generators before each item of an iterable, as ``SeededDataset`` does before each sample.

    A stream has no indices, so an item's draws are a function of ``(seed, epoch, rank, worker, position)``. There
    are two ways to make them independent of the rank and worker count:

    - Put the random part in ``transform`` and name each item with ``key`` (an integer, string, bytes or a tuple of
      those). ``transform(item)`` then draws from ``(seed, epoch, key(item))``.
    - Pass ``sharded=False`` for a stream that every reader reads whole, and shard afterwards. All readers then
      draw alike, which is also what a shuffle before sharding needs.
    """

    _WRAPS = "stream"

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
        super().__init__(draws=True)
        self.stream = stream
        self.transform = transform
        self.seed = integer("seed", seed)
        self.key = key
        self.sharded = sharded
        self.rank = rank
        self._check_thread = ThreadCheck(type(self).__name__)

    def _draws_by_position(self) -> bool:
        return self.key is None

    def _before_workers_start(self, loader: Any) -> None:
        super()._before_workers_start(loader)
        self._compare_seeds(loader.dataset)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._begin_pass()
        info = get_worker_info()
        if info is None:
            self._compare_seeds(_frameworks.outermost_dataset())
        reader = (self.rank, 0 if info is None else info.id) if self.sharded else ()
        with preserved_outside_workers():
            seed_globals("stream start", self.seed, epoch, reader)
            items = iter(self._passes.begin(self.stream))
        for position in itertools.count():
            self._check_thread()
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
