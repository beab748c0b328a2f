"""Splitting a stream that every reader sees whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch.utils.data import IterableDataset

from ._arguments import TAILS, Tail, integer, length, require_choice, require_iterable
from ._epoch import SharedEpoch
from ._ranks import resolve_replicas, worker_and_count
from ._sampler import require_a_full_round, share_of
from ._source import Passes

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


class ShardedStream(IterableDataset[T]):
    """Split ``stream`` over ranks and workers. Every reader iterates all of it, and must see the same order.

    Items are dealt to the ranks in turn, with the last round handled by ``tail`` as in ``DistributedSampler``.
    With ``pad`` and ``drop`` all ranks yield equally many batches. A rank's items go to its workers in runs of
    ``batch_size``: give it the loader's, and the batches and ``len(loader)`` are the same for any worker count.
    """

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
        self.stream = stream
        self.num_replicas, self.rank = resolve_replicas(num_replicas, rank)
        self.tail = tail
        self.batch_size = integer("batch_size", batch_size, 1)
        self._epoch = SharedEpoch()
        self._passes = Passes("stream")

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to the wrapped stream, in persistent workers too."""
        self._epoch.set(epoch, self.stream)

    def __len__(self) -> int:
        """Count this rank's items, if the wrapped stream has a length."""
        return share_of(length("stream", self.stream), self.num_replicas, self.rank, self.tail)

    def __iter__(self) -> Iterator[T]:
        self._epoch.catch_up(self.stream)
        worker, workers = worker_and_count()
        for position, item in enumerate(self._items_of_rank()):
            if position // self.batch_size % workers == worker:
                yield item

    def _items_of_rank(self) -> Iterator[T]:
        padding: list[T] = []
        own: list[T] = []
        count = 0
        for count, item in enumerate(self._passes.begin(self.stream), 1):
            # Only lower ranks' first items can be this rank's padding.
            if self.tail == "pad" and count <= self.rank:
                padding.append(item)
            if (count - 1) % self.num_replicas == self.rank:
                own.append(item)
            # Under "drop", an item is held until its round is known to be complete.
            if own and (self.tail != "drop" or count % self.num_replicas == 0):
                yield own.pop()
        require_a_full_round(count, self.num_replicas, self.tail)
        left_over = count % self.num_replicas
        if self.tail == "pad" and 0 < left_over <= self.rank:
            yield padding[(self.rank - left_over) % count]
