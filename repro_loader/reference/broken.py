"""BROKEN ON PURPOSE. Twins of the reference pieces for tests and benchmarks. Do not train with them."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from ._arguments import epoch_number, integer, is_map_style, mismatch
from ._random.generators import GlobalStates, preserved_globals, seed_globals
from ._random.slots import StateTable
from ._ranks import resolve_rank

__all__ = ["OneSharedState", "SharedQueueLoader"]

T = TypeVar("T")


class SharedQueueLoader(DataLoader[T]):
    """The twin of ``FixedWorkerLoader``: whichever worker is free takes the next batch from one shared queue.

    Timing decides which worker's random stream a batch gets and, unless ``in_order=True``, the order of delivery.
    Everything else is torch's own loader, so that a benchmark compares the queues alone.
    """

    def __init__(
        self, dataset: Dataset[T], batch_size: int | None = 1, *, in_order: bool = False, **options: Any
    ) -> None:
        if not is_map_style(dataset):
            raise TypeError(mismatch("dataset", dataset, "map-style"))
        if options.get("persistent_workers"):
            raise ValueError(mismatch("persistent_workers", True, "False, as no message can reach a chosen worker"))
        super().__init__(dataset, batch_size, **options)
        self.in_order = in_order  # Before 2.6, torch has no such option and always restores the order.

    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        context = self.multiprocessing_context
        self.multiprocessing_context = _OneIndexQueue(context or multiprocessing.get_context())
        try:
            return super().__iter__()
        finally:
            self.multiprocessing_context = context


class _OneIndexQueue(BaseContext):
    """torch asks its context for the result queue and then for one index queue per worker; those are all one here."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._queues: list[Any] = []
        self.Process = context.Process

    def get_context(self, method: str | None = None) -> Any:
        return self._context.get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._context.get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> Any:
        if len(self._queues) < 2:
            self._queues.append(self._context.Queue(maxsize))
        return self._queues[-1]


class OneSharedState:
    """The twin of ``SlotGenerators``: one state in shared memory, which every task loads, advances and stores.

    Tasks that overlap start from the same state and draw the same numbers. A lock around the whole task would
    stop that, but timing would still decide which task gets which numbers.
    """

    def __init__(self, *, seed: int = 0, rank: int | None = None) -> None:
        self.seed = integer("seed", seed)
        self.rank = resolve_rank(rank)
        self._table = StateTable(1)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        with preserved_globals():
            seed_globals("one shared state", self.seed, self.rank, epoch_number(epoch))
            self._latest = GlobalStates.capture()
        self._table.store(0, 0, self._latest)

    @contextmanager
    def use(self, task: int) -> Iterator[None]:
        with preserved_globals():
            # Colliding writers can leave the row unreadable; the last state seen will do for this twin.
            self._latest = self._table.load(0)[1] or self._latest
            self._latest.restore()
            yield
            self._table.store(0, 0, GlobalStates.capture())
