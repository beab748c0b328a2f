"""Splitting a stream that every reader sees whole."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from . import _frameworks
from ._arguments import TAILS, Tail, integer, length, require_choice, require_iterable
from ._ranks import must_guess, resolve_replicas, warn_unless_split_once, worker_and_count
from ._sampler import require_a_full_round, share_of
from ._stream_wrapper import StreamWrapper
from ._whole_stream import read_whole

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


class ShardedStream(StreamWrapper, IterableDataset[T]):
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
        super().__init__(draws=False)
        self.stream = stream
        self.num_replicas, self.rank = resolve_replicas(num_replicas, rank)
        self.tail = tail
        self.batch_size = integer("batch_size", batch_size, 1)
        self._guessed_replicas = must_guess(num_replicas)
        # Hugging Face's split_dataset_by_node leaves this mark.
        if self.num_replicas > 1 and getattr(stream, "_distributed", None):
            warnings.warn(
                "the stream has already been split over the ranks, so ShardedStream would lose samples. Leave out "
                "split_dataset_by_node, or pass num_replicas=1",
                stacklevel=2,
            )

    def _warn_of_misuse(self) -> None:
        super()._warn_of_misuse()
        warn_unless_split_once("ShardedStream", self.num_replicas, guessed=self._guessed_replicas)

    def _before_workers_start(self, loader: Any) -> None:
        super()._before_workers_start(loader)
        # Each worker then ends on a short batch, which len(loader) does not count.
        batches_are_cut = loader.num_workers > 1 and self.batch_size % (loader.batch_size or 1)
        if batches_are_cut and isinstance(self.stream, Sized) and _frameworks.is_in_a_trainer():
            warnings.warn(
                "the trainer stops after len(loader) batches, and the workers may make more. Give ShardedStream "
                f"the loader's batch_size={loader.batch_size}",
                stacklevel=2,
            )

    def __len__(self) -> int:
        """Count this rank's items, if the wrapped stream has a length."""
        return share_of(length("stream", self.stream), self.num_replicas, self.rank, self.tail)

    def __iter__(self) -> Iterator[T]:
        self._begin_pass()
        worker, workers = worker_and_count()
        for position, item in enumerate(self._items_of_rank()):
            if position // self.batch_size % workers == worker:
                yield item

    def _items_of_rank(self) -> Iterator[T]:
        padding: list[T] = []
        own: list[T] = []
        count = 0
        for count, item in enumerate(read_whole(self._passes.begin(self.stream)), 1):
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
