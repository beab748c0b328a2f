"""A loader whose first stage runs once, in the main process, and feeds the workers."""

from __future__ import annotations

import multiprocessing
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import IterableDataset

from .._arguments import epoch_number, integer, mismatch, require_callable, seconds
from .._datasets.wrapper import Wrapper
from .._epochs.clock import Clock
from .._epochs.epoch import UNTOLD, Epoch, Origin
from .._epochs.passes import lead
from .._epochs.reading import Reading
from .._frameworks import running_loop
from .._parts import forward_epoch
from .._ranks import worker_and_count
from .._streams.sharding import ShardedStream, shard, shard_chunks
from .._streams.source import Passes
from .dispatcher import Dispatcher
from .fixed_workers import FixedWorkerLoader
from .parcel import receive_item
from .policies import DispatchPolicy, broadcast, round_robin
from .threads import Threads
from .unsplit import require_split_source

Stage = Callable[[Iterable[Any]], Iterable[Any]]

# How soon a serving thread notices that its pass was abandoned.
_POLL_SECONDS = 0.05
_ITEM, _END, _FAILED = b"item", b"end", b"failed"
_EXHAUSTED = object()


class RunOnceLoader:
    """Iterate ``source`` once per epoch in a thread of this process, and hand its items to the workers.

    ``source`` is an iterable, or a function that returns one; it is never sent to a worker. ``policy`` names the
    workers that get each item. Arrays and tensors in an item are stored once and mapped by all of them. Each
    worker passes its items through ``stages``, functions from iterable to iterable such as ``shard``, and batches
    the result. Other options are ``FixedWorkerLoader``'s, except ``persistent_workers``.

    At most ``buffer_size`` items wait for a worker, and one more is loaded ahead. A worker that finishes or dies is
    skipped. One that keeps the others and the trainer waiting for ``stall_timeout`` seconds causes ``TimeoutError``.
    """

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
        self._clock = Clock("RunOnceLoader", draws=True)
        self._epoch = UNTOLD
        self._options = options
        self._latest_threads: Threads | None = None
        self._passes = Passes("source")
        # Building a loader now reports a bad option here, not at the first batch.
        self.num_workers = FixedWorkerLoader(_WorkerPipeline(stages), **self._options).num_workers
        if policy is round_robin and self.num_workers > 1 and any(map(_splits_over_workers, stages)):
            raise ValueError(
                "round_robin gives each worker a share, and a stage shards that share again, so items would be lost. "
                "Use policy=broadcast, or leave that stage out"
            )

    @property
    def epoch(self) -> int:
        return (self._clock.own or self._epoch).number

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._clock.set(epoch_number(epoch))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the workers' seeds, and of the source and stages that have ``set_epoch``."""
        self.epoch = epoch
        self._wait_for_abandoned_read()
        for part in (self.source, *self.stages):
            forward_epoch(part, self.epoch)

    def _wait_for_abandoned_read(self) -> None:
        if self._latest_threads is not None:
            self._latest_threads.wait_until_ended()

    def _begin_pass(self) -> None:
        self._wait_for_abandoned_read()
        reading = Reading(running_loop(), self)
        reading.loop.require_resumable(self, None)
        if self._options.get("rank") is None:
            require_split_source(self.source, self.stages)
        self._epoch = self._clock.choose(reading)
        if self._epoch.origin is Origin.SET:
            self._epoch = Epoch(self._epoch.number)
        for part in (self.source, *self.stages):
            if self._epoch.origin is Origin.NAMED:
                forward_epoch(part, self.epoch, except_to=Wrapper)
            lead(part, self._epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_threads": None}

    def __iter__(self) -> Iterator[Any]:
        self._begin_pass()
        dispatcher = Dispatcher(self.policy, max(self.num_workers, 1), self.buffer_size, self.stall_timeout)
        pipeline = _WorkerPipeline(self.stages, self._epoch)
        loader = FixedWorkerLoader(pipeline, **self._options)
        loader.epoch = self._epoch.key
        batches: Iterator[Any] = iter(())
        try:
            with Threads(stop=dispatcher.close) as threads:
                self._latest_threads = threads
                with pipeline.connected(dispatcher, self.num_workers) as connections:
                    batches = iter(loader)
                # Threads start after the workers, since a fork would copy any lock that they held.
                threads.start("repro-loader-source", dispatcher.read, self._open_source)
                for worker, connection in enumerate(connections):
                    threads.start("repro-loader-serve", _serve, dispatcher, worker, connection, threads.stopping)
                while True:
                    with dispatcher.trainer_waiting():
                        batch = next(batches, _EXHAUSTED)
                    if batch is _EXHAUSTED:
                        return
                    yield batch
        except Exception as error:
            if self.num_workers:
                # torch's frames form a cycle that would keep the workers alive until a garbage collection.
                traceback.clear_frames(error.__traceback__)
            if not isinstance(error, _SourceFailed):
                raise
        finally:
            # Dropping the iterator stops the workers, which by now are not waiting for items.
            del batches
        assert dispatcher.error is not None
        raise dispatcher.error

    def _open_source(self) -> Iterator[Any]:
        if isinstance(self.source, Iterable):
            return iter(self._passes.begin(self.source))
        source = self.source()
        lead(source, self._epoch)
        return iter(source)


def _splits_over_workers(stage: Stage) -> bool:
    return getattr(stage, "func", stage) in (shard, shard_chunks, ShardedStream)


class _SourceFailed(Exception):
    """Raised in a worker; the trainer gets the source's own exception in its place."""


def _serve(dispatcher: Dispatcher, worker: int, connection: Connection, stopping: threading.Event) -> None:
    """Answer one worker's requests. A closed connection means that it has finished or died."""
    try:
        with connection, suppress(EOFError, ConnectionError):
            while not stopping.is_set():
                if not connection.poll(_POLL_SECONDS):
                    continue
                connection.recv_bytes()
                parcel = dispatcher.wait_for_parcel(worker)
                if parcel is None:
                    break
                connection.send_bytes(_ITEM)
                parcel.send(connection)
                del parcel
            connection.send_bytes(_END if dispatcher.error is None else _FAILED)
    finally:
        dispatcher.retire(worker)


def _request_items(connection: Connection) -> Iterator[Any]:
    while True:
        # The main process may have said its last word and hung up already.
        with suppress(ConnectionError):
            connection.send_bytes(b"next")
        reply = connection.recv_bytes()
        if reply == _END:
            return
        if reply == _FAILED:
            raise _SourceFailed
        yield receive_item(connection)


def _take_items(dispatcher: Dispatcher) -> Iterator[Any]:
    while (parcel := dispatcher.wait_for_parcel(0)) is not None:
        yield parcel.open()
    if dispatcher.error is not None:
        raise _SourceFailed


class _WorkerPipeline(IterableDataset[Any]):
    def __init__(self, stages: Sequence[Stage], epoch: Epoch = UNTOLD) -> None:
        self._stages = stages
        self._epoch = epoch
        self._dispatcher: Dispatcher | None = None
        self._main_ends: list[Connection] = []
        self._worker_ends: list[Connection] = []

    @contextmanager
    def connected(self, dispatcher: Dispatcher, num_workers: int) -> Iterator[list[Connection]]:
        """Make one connection for each worker that is started inside this block, and give the main process's ends."""
        self._dispatcher = None if num_workers else dispatcher
        for _ in range(num_workers):
            main_end, worker_end = multiprocessing.Pipe()
            self._main_ends.append(main_end)
            self._worker_ends.append(worker_end)
        try:
            yield self._main_ends
        finally:
            for worker_end in self._worker_ends:
                worker_end.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_main_ends": []}

    def __iter__(self) -> Iterator[Any]:
        if self._dispatcher is not None:
            return self._run_stages(_take_items(self._dispatcher))
        own = self._worker_ends[worker_and_count()[0]]
        # A death shows as a closed connection only if no other process holds that end.
        for connection in (*self._main_ends, *self._worker_ends):
            if connection is not own:
                connection.close()
        return self._run_stages_then_hang_up(own)

    def _run_stages_then_hang_up(self, connection: Connection) -> Iterator[Any]:
        with connection:
            yield from self._run_stages(_request_items(connection))

    def _run_stages(self, items: Iterable[Any]) -> Iterator[Any]:
        for stage in self._stages:
            items = stage(items)
            # A stage such as SeededStream is built anew in each pass, where no set_epoch can reach it.
            lead(items, self._epoch)
        yield from items
