"""Splitting a stream that every reader sees whole."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from .._arguments import TAILS, Tail, integer, length, length_if_any, require_choice, require_iterable
from .._epochs.clock import Epoch
from .._frameworks import Reader
from .._parts import parts_of
from .._random.generators import depends_on_globals
from .._ranks import Replica, known_place
from .._samplers.base import require_a_full_round, share_of
from .._splits import require_one_split, shares_in
from .seeded import SeededStream
from .whole_stream import read_whole, worker_and_count
from .wrapper import StreamWrapper

T = TypeVar("T")


def shard(items: Iterable[T]) -> Iterator[T]:
    """Yield this worker's share of ``items``: with two workers, the even positions or the odd ones."""
    worker, workers = worker_and_count()
    yield from itertools.islice(items, worker, None, workers)


def shard_chunks(chunks: Iterable[Sequence[T]]) -> Iterator[T]:
    """Yield this worker's share of the samples in ``chunks``, without touching those of other workers."""
    first, workers = worker_and_count()
    for chunk in chunks:
        size = length("chunk", chunk)
        for position in range(first, size, workers):
            yield chunk[position]
        # The turn carries over, or worker 0 would get the spare sample of every chunk.
        first = (first - size) % workers
        del chunk


def _in_one_order(items: Iterator[T], epoch: Epoch) -> Iterator[T]:
    """A shuffle has drawn by its first item, so only that one is watched."""
    first, has_drawn = depends_on_globals(lambda: list(itertools.islice(items, 1)), "first item", epoch.key)
    if has_drawn:
        raise ValueError(
            "a ShardedStream splits a stream that draws from a global generator, so its readers' orders may differ "
            "and items would be lost. Wrap that stream in SeededStream(stream, sharded=False)"
        )
    return itertools.chain(first, items)


class ShardedStream(StreamWrapper, Replica, IterableDataset[T]):
    """Split ``stream`` over ranks and workers. Every reader iterates all of it, and must see the same order.

    Items are dealt to the ranks in turn, with the last round handled by ``tail`` as in ``DistributedSampler``.
    With ``pad`` and ``drop`` all ranks yield equally many batches. A rank's items go to its workers in runs of
    ``batch_size``: give it the loader's, and the batches and ``len(loader)`` are the same for any worker count.
    A stream that would split itself over the workers is told that there is only one.
    """

    _WRAPS = "stream"

    def __init__(
        self,
        stream: Iterable[T],
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        tail: Tail = "pad",
        batch_size: int = 1,
    ) -> None:
        require_iterable("stream", stream)
        require_choice("tail", tail, TAILS)
        super().__init__(None)
        self.stream = stream
        self._take_place(num_replicas, rank)
        self.tail = tail
        self.batch_size = integer("batch_size", batch_size, 1)
        if self._place is not None:
            self._require_whole_stream()

    def _require_whole_stream(self) -> None:
        place = known_place()
        for shares in shares_in(self.stream) if self.num_replicas > 1 else ():
            # A split over the nodes and then over each node's ranks is sound.
            if place is None or shares * self.num_replicas != place.world_size:
                raise ValueError(
                    "the stream has already been split over the ranks, so ShardedStream would lose samples. Leave "
                    "out split_dataset_by_node or the inner split, or pass num_replicas=1"
                )

    def _check_pass(self, reader: Reader) -> None:
        super()._check_pass(reader)
        self._require_whole_stream()
        require_one_split(self, reader)
        if reader.restarts is not None and reader.loader is not None and self._is_cut_short(reader.loader):
            raise ValueError(
                "the trainer stops after len(loader) batches, and the workers would make more. Give ShardedStream "
                f"the loader's batch_size={reader.loader.batch_size}"
            )

    def _is_cut_short(self, loader: Any) -> bool:
        """Each worker may end on a short batch, which ``len(loader)`` does not count."""
        if loader.num_workers < 2 or loader.drop_last or not loader.batch_size or not (size := length_if_any(self)):
            return False
        rounds, rest = divmod(size, self.batch_size * loader.num_workers)
        extras = (min(max(rest - worker * self.batch_size, 0), self.batch_size) for worker in range(loader.num_workers))
        batches = sum(-(-(rounds * self.batch_size + extra) // loader.batch_size) for extra in extras)
        return bool(batches > -(-size // loader.batch_size))

    def __len__(self) -> int:
        """Count this rank's items, if the wrapped stream has a length."""
        return share_of(length("stream", self.stream), self.num_replicas, self.rank, self.tail)

    def _items(self, epoch: Epoch) -> Iterator[T]:
        worker, workers = worker_and_count()
        has_other_readers = self.num_replicas > 1 or workers > 1
        for part in parts_of(self.stream):
            if isinstance(part, SeededStream) and part.sharded:
                part._must_not_draw = has_other_readers
        items = read_whole(self._open())
        # A background thread shares the generators with the trainer, whose draws would pass for the stream's.
        if has_other_readers and threading.current_thread() is threading.main_thread():
            items = _in_one_order(items, epoch)
        for position, item in enumerate(self._items_of_rank(items)):
            if position // self.batch_size % workers == worker:
                yield item

    def _items_of_rank(self, items: Iterator[T]) -> Iterator[T]:
        rank, replicas = self._find_place()
        padding: list[T] = []
        own: list[T] = []
        count = 0
        for count, item in enumerate(items, 1):
            # Only lower ranks' first items can be this rank's padding.
            if self.tail == "pad" and count <= rank:
                padding.append(item)
            if (count - 1) % replicas == rank:
                own.append(item)
            # Under "drop", an item is held until its round is known to be complete.
            if own and (self.tail != "drop" or count % replicas == 0):
                yield own.pop()
        require_a_full_round(count, replicas, self.tail)
        left_over = count % replicas
        if self.tail == "pad" and 0 < left_over <= rank:
            yield padding[(rank - left_over) % count]
