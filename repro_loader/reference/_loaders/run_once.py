"""A loader whose first stage runs once, in the main process, and feeds the workers."""

from __future__ import annotations

import multiprocessing
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from .._arguments import epoch_number, integer, mismatch, require_callable, seconds
from .._datasets.wrapper import Wrapper
from .._epochs.clock import Clock
from .._epochs.epoch import UNTOLD, Epoch, Origin
from .._epochs.passes import lead
from .._frameworks import accelerate, find_reader
from .._parts import forward_epoch
from .._ranks import worker_and_count
from .._splits import shares_in, unsplit
from .._streams.sharding import ShardedStream, shard, shard_chunks
from .._streams.wrapper import require_second_pass
from .dispatcher import Dispatcher
from .fixed_workers import FixedWorkerLoader
from .policies import DispatchPolicy, broadcast, round_robin
from .shared_item import receive_item
from .threads import Threads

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
        self._clock = Clock("RunOnceLoader", options.get("seed", 0))
        self._epoch = UNTOLD
        self._options = options
        self._latest_threads: Threads | None = None
        self._was_opened = False
        # Building a loader now reports a bad option here, not at the first batch.
        self.num_workers = FixedWorkerLoader(_WorkerPipeline(stages), **self._options).num_workers
        if policy is round_robin and self.num_workers > 1 and self._has_stage(shard, shard_chunks, ShardedStream):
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
        forward_epoch(self.source, *self.stages, epoch=self.epoch)

    def _has_stage(self, *kinds: object) -> bool:
        return any(getattr(stage, "func", stage) in kinds for stage in self.stages)

    def _wait_for_abandoned_read(self) -> None:
        if self._latest_threads is not None:
            self._latest_threads.wait_until_ended()

    def _begin_pass(self) -> None:
        self._wait_for_abandoned_read()
        reader = find_reader(self)
        reader.require_sound_resume()
        is_split = self._options.get("rank") is not None or self._has_stage(ShardedStream) or shares_in(self.source)
        if not is_split and accelerate.has_other_processes():
            raise unsplit("RunOnceLoader", "Use ShardedStream as a stage or, if the source takes its share, pass rank")
        epoch = self._clock.choose(reader)
        self._epoch = Epoch(epoch.number) if epoch.origin is Origin.SET else epoch
        if self._epoch.origin is Origin.NAMED:
            forward_epoch(self.source, *self.stages, epoch=epoch.number, except_to=Wrapper)
        for part in (self.source, *self.stages):
            lead(part, self._epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_threads": None}

    def __iter__(self) -> Iterator[Any]:
        self._begin_pass()
        dispatcher = Dispatcher(self.policy, max(self.num_workers, 1), self.buffer_size, self.stall_timeout)
        pipeline = _WorkerPipeline(self.stages, self._epoch)
        loader = FixedWorkerLoader(pipeline, **self._options)
        loader.epoch = self._epoch.key
        self._clock.guard.watch(dispatcher)
        batches: Iterator[Any] = iter(())
        try:
            with Threads(stop=dispatcher.close) as threads:
                self._latest_threads = threads
                with pipeline.connected(max(self.num_workers, 1), has_workers=self.num_workers > 0) as connections:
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
            if self._was_opened:
                require_second_pass("source", self.source)
            self._was_opened = True
            return iter(self.source)
        source = self.source()
        lead(source, self._epoch)
        return iter(source)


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
                if (item := dispatcher.wait_for_item(worker)) is None:
                    break
                connection.send_bytes(_ITEM)
                item.send(connection)
                del item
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


class _WorkerPipeline(IterableDataset[Any]):
    def __init__(self, stages: Sequence[Stage], epoch: Epoch = UNTOLD) -> None:
        self._stages = stages
        self._epoch = epoch
        self._main_ends: list[Connection] = []
        self._worker_ends: list[Connection] = []

    @contextmanager
    def connected(self, readers: int, *, has_workers: bool) -> Iterator[list[Connection]]:
        """Make one connection for each reader that is started inside this block, and give the main process's ends."""
        for _ in range(readers):
            main_end, worker_end = multiprocessing.Pipe()
            self._main_ends.append(main_end)
            self._worker_ends.append(worker_end)
        try:
            yield self._main_ends
        finally:
            for worker_end in self._worker_ends if has_workers else ():
                worker_end.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_main_ends": []}

    def __iter__(self) -> Iterator[Any]:
        own = self._worker_ends[worker_and_count()[0]]
        # A death shows as a closed connection only if no other process holds that end.
        for connection in (*self._main_ends, *self._worker_ends) if get_worker_info() is not None else ():
            if connection is not own:
                connection.close()
        with own:
            items: Iterable[Any] = _request_items(own)
            for stage in self._stages:
                items = stage(items)
                # A stage such as SeededStream is built anew in each pass, where no set_epoch can reach it.
                lead(items, self._epoch)
            yield from items
