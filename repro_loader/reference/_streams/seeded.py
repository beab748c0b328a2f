"""A stream whose randomness belongs to the item, not to the process that loads it."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._arguments import integer, length, mismatch, require_callable, require_iterable
from .._epochs.clock import Epoch
from .._random.generators import KeyPart, draws_nothing, preserved_outside_workers, seed_globals
from .._ranks import HasRank
from .whole_stream import actual_worker
from .wrapper import StreamWrapper

_END = object()


class SeededStream(StreamWrapper, HasRank, IterableDataset[Any]):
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
        self.seed = integer("seed", seed)
        super().__init__(self.seed, shuffles=not sharded)
        self.stream = stream
        self.transform = transform
        self.key = key
        self._seed_of_positions = self.seed if key is None else None
        self.sharded = sharded
        self.rank = rank
        # A ShardedStream around this one needs all its readers to see the same order.
        self._must_not_draw = False

    def __len__(self) -> int:
        return length("stream", self.stream)

    def _items(self, epoch: Epoch) -> Iterator[Any]:
        self._clock.require_trainers_thread()
        info = actual_worker()
        reader = (self.rank, 0 if info is None else info.id) if self.sharded else ()
        with preserved_outside_workers():
            items = self._read(lambda: iter(self._open()), "stream start", self.seed, epoch.key, reader)
        for position in itertools.count():
            self._clock.require_trainers_thread()
            with preserved_outside_workers():
                item = self._read(lambda: next(items, _END), "stream item", self.seed, epoch.key, reader, position)
                if item is _END:
                    return
                if self.key is not None:
                    seed_globals("keyed item", self.seed, epoch.key, _plain_key(self.key(item)))
                if self.transform is not None:
                    item = self.transform(item)
            yield item

    def _read(self, step: Callable[[], Any], *key: KeyPart) -> Any:
        if not self._must_not_draw:
            seed_globals(*key)
            return step()
        result, is_pure = draws_nothing(step, *key)
        if not is_pure:
            raise ValueError(
                "a ShardedStream splits a SeededStream that draws differently for each reader, so their orders may "
                "differ and items would be lost. Pass sharded=False to the SeededStream"
            )
        return result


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
