"""A loader whose first stage runs once, in the main process, and feeds the workers."""

import math
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from .._arguments import integer, mismatch, require_callable, require_iterable, seconds
from .._epochs.clock import UNTOLD, Epoch, Origin
from .._epochs.passes import pieces_in
from .._frameworks import Reader, accelerate
from .._splits import shares_in, unsplit
from .._streams.sharding import ShardedStream, shard, shard_chunks
from .._streams.whole_stream import worker_and_count
from .._streams.wrapper import StreamWrapper
from .dispatcher import Dispatcher
from .fixed_workers import FixedWorkerLoader
from .shared_item import SharedItem, receive_item

Stage = Callable[[Iterable[Any]], Iterable[Any]]

# How soon a serving thread notices that its pass was abandoned.
_POLL_SECONDS = 0.05


class DispatchPolicy(Protocol):
    """Names the workers that get ``item``, the one at ``position`` in this epoch. It runs in the main process."""

    def __call__(self, position: int, item: Any, num_workers: int, /) -> Iterable[int]: ...


def broadcast(position: int, item: Any, num_workers: int, /) -> Iterable[int]:
    """Give every item to every worker."""
    return range(num_workers)


def round_robin(position: int, item: Any, num_workers: int, /) -> Iterable[int]:
    """Give item i to worker i mod n alone."""
    return (position % num_workers,)


class RunOnceLoader(StreamWrapper):
    """Iterate ``source`` once per epoch in a thread of this process, and hand its items to the workers.

    ``source`` is an iterable, or a function that returns one; it is never sent to a worker. ``policy`` names the
    workers that get each item. Arrays and tensors in an item are stored once and mapped by all of them. Each
    worker passes its items through ``stages``, functions from iterable to iterable such as ``shard``, and batches
    the result. Other options are ``FixedWorkerLoader``'s, except ``persistent_workers``.

    At most ``buffer_size`` items wait for a worker, and one more is loaded ahead. A worker that finishes or dies is
    skipped. One that keeps the others and the trainer waiting for ``stall_timeout`` seconds causes ``TimeoutError``.
    """

    _WRAPS = "source"

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        *stages: Stage,
        policy: DispatchPolicy = broadcast,
        buffer_size: int = 2,
        stall_timeout: float | None = 120.0,
        **options: Any,
    ) -> None:
        if not isinstance(source, Iterable) and not callable(source):
            raise TypeError(mismatch("source", source, "an iterable or a function that returns one"))
        for number, stage in enumerate(stages):
            require_callable(f"stages[{number}]", stage)
        require_callable("policy", policy)
        if options.get("persistent_workers"):
            raise ValueError(mismatch("persistent_workers", True, "False, as each epoch connects its own workers"))
        self.source = source
        self.stages = stages
        self.policy = policy
        self.buffer_size = integer("buffer_size", buffer_size, 1)
        self.stall_timeout = seconds("stall_timeout", stall_timeout)
        super().__init__(options.get("seed", 0))
        self._options = options
        self._dispatcher = Dispatcher()
        # Building a loader now reports a bad option here, not at the first batch.
        self.num_workers = FixedWorkerLoader(_WorkerPipeline(stages), **self._options).num_workers
        if policy is round_robin and self.num_workers > 1 and self._has_stage(shard, shard_chunks, ShardedStream):
            raise ValueError(
                "round_robin gives each worker a share, and a stage shards that share again, so items would be lost. "
                "Use policy=broadcast, or leave that stage out"
            )

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the workers' seeds, and of the source and stages that have ``set_epoch``."""
        self._dispatcher.wait_until_ended()
        super().set_epoch(epoch)

    def _wrapped(self) -> Sequence[Any]:
        return self.source, *self.stages

    def _has_stage(self, *kinds: object) -> bool:
        return any(getattr(stage, "func", stage) in kinds for stage in self.stages)

    def _check_pass(self, reader: Reader) -> None:
        self._dispatcher.wait_until_ended()
        super()._check_pass(reader)
        is_split = self._options.get("rank") is not None or self._has_stage(ShardedStream) or shares_in(self.source)
        if not is_split and accelerate.has_other_processes():
            raise unsplit("RunOnceLoader", "Use ShardedStream as a stage or, if the source takes its share, pass rank")

    def _items(self, epoch: Epoch) -> Iterator[Any]:
        readers = max(self.num_workers, 1)
        dispatcher = self._dispatcher = Dispatcher(readers, self.buffer_size, self.stall_timeout)
        pipeline = _WorkerPipeline(self.stages, epoch, readers)
        loader = FixedWorkerLoader(pipeline, **self._options)
        loader._seeder._clock.set(epoch.key)
        batches = iter(loader)
        for connection in pipeline.worker_ends if self.num_workers else ():
            connection.close()
        try:
            with dispatcher:
                # Threads start after the workers, since a fork would copy any lock that they held.
                dispatcher.start("repro-loader-source", dispatcher.read, self._deliveries(epoch, readers))
                for worker, connection in enumerate(pipeline.main_ends):
                    dispatcher.start("repro-loader-serve", _serve, dispatcher, worker, connection)
                dispatcher.trainer_waiting_since = time.monotonic()
                for batch in batches:
                    dispatcher.trainer_waiting_since = math.inf
                    yield batch
                    dispatcher.trainer_waiting_since = time.monotonic()
                return
        except Exception as error:
            if self.num_workers:
                # torch's frames form a cycle that would keep the workers alive until a garbage collection.
                traceback.clear_frames(error.__traceback__)
            if not isinstance(error, _SourceFailed):
                raise
        finally:
            # Dropping the iterator stops the workers, which by now are not waiting for items.
            del batches
        dispatcher.raise_any_error()

    def _deliveries(self, epoch: Epoch, readers: int) -> Iterator[tuple[Any, set[int]]]:
        position = 0
        # Not enumerate(), which would keep each chunk alive until the next has been loaded.
        for item in _led(self._open() if isinstance(self.source, Iterable) else self.source(), epoch):
            workers = self.policy(position, item, readers)
            require_iterable("policy(...)", workers)
            recipients = {integer("policy's worker", worker, 0, readers - 1) for worker in workers}
            item = SharedItem(item) if recipients else None
            yield item, recipients
            del item
            position += 1  # noqa: SIM113


def _led(items: Iterable[Any], epoch: Epoch) -> Iterable[Any]:
    """Give the epoch to the pieces in a source or stage. Most are built anew in each pass, out of set_epoch's reach."""
    for clock in (piece._clock for piece in pieces_in(items) if piece._clock.own is None):
        if epoch.origin is Origin.COUNTED and epoch.key:
            clock.require_countable(can_be_saved=False)
        clock.follow(Epoch(epoch.number) if epoch.origin is Origin.SET else epoch)
    return items


class _SourceFailed(Exception):
    """Raised in a worker; the trainer gets the source's own exception in its place."""


def _serve(dispatcher: Dispatcher, worker: int, connection: Connection) -> None:
    """Answer one worker's requests. A closed connection means that it has finished or died."""
    try:
        with connection, suppress(EOFError, ConnectionError):
            while not dispatcher.is_stopping:
                if not connection.poll(_POLL_SECONDS):
                    continue
                connection.recv_bytes()
                if (item := dispatcher.wait_for_item(worker)) is None:
                    break
                item.send(connection)
                del item
            connection.send(None if dispatcher.error is None else _SourceFailed())
    finally:
        dispatcher.retire(worker)


def _request_items(connection: Connection) -> Iterator[Any]:
    while True:
        # The main process may have said its last word and hung up already.
        with suppress(ConnectionError):
            connection.send_bytes(b"next")
        if (reply := connection.recv()) is None:
            return
        if isinstance(reply, _SourceFailed):
            raise reply
        yield receive_item(connection, *reply)


class _WorkerPipeline(IterableDataset[Any]):
    def __init__(self, stages: Sequence[Stage], epoch: Epoch = UNTOLD, readers: int = 0) -> None:
        self._stages, self._epoch = stages, epoch
        pipes = [multiprocessing.Pipe() for _ in range(readers)]
        self.main_ends, self.worker_ends = [pipe[0] for pipe in pipes], [pipe[1] for pipe in pipes]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "main_ends": []}

    def __iter__(self) -> Iterator[Any]:
        own = self.worker_ends[worker_and_count()[0]]
        # A death shows as a closed connection only if no other process holds that end.
        for connection in (*self.main_ends, *self.worker_ends) if get_worker_info() is not None else ():
            if connection is not own:
                connection.close()
        with own:
            items: Iterable[Any] = _request_items(own)
            for stage in self._stages:
                items = _led(stage(items), self._epoch)
            yield from items
