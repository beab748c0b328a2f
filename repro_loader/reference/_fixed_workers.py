"""A loader whose output is fixed for a given seed, rank, worker count and epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ._arguments import epoch_number, integer, mismatch
from ._distributed_sampler import DistributedSampler
from ._epoch import forward_epoch_to_parts
from ._generators import KeyPart, iterate_privately, mix, seed_globals
from ._ranks import resolve_rank

T = TypeVar("T")


def seed_worker(worker_id: int, *, seed: int | None = None, rank: int | None = None, epoch: int = 0) -> None:
    """Seed ``random``, NumPy and torch from ``(seed, rank, worker_id, epoch)``. Use it as ``worker_init_fn``.

    ``seed`` defaults to the one that torch drew for this worker, which is new each time workers start. ``rank``
    defaults to the process group's, then to ``$RANK``, then to 0.
    """
    if seed is None:
        info = get_worker_info()
        if info is None:
            raise ValueError("seed must be given outside a DataLoader worker, but got seed=None")
        seed = info.seed
    worker_id = integer("worker_id", worker_id, 0)
    seed_globals(*_worker_key(integer("seed", seed), resolve_rank(rank), worker_id, epoch_number(epoch)))


def _worker_key(seed: int, rank: int, worker_id: int, epoch: int) -> tuple[str, int, int, int, int]:
    return "worker", seed, rank, worker_id, epoch


class FixedWorkerLoader(DataLoader[T]):
    """A ``DataLoader`` in which batch i goes to worker i mod n, which draws from ``(seed, rank, worker, epoch)``.

    torch already gives each worker a queue and delivers in order. This adds seeds that no earlier iteration can
    shift, and never touches the caller's generators. No workers gives the batches of one worker. The epoch moves
    only with ``set_epoch``. Other options are ``DataLoader``'s, except ``generator`` and ``in_order=False``.
    """

    def __init__(
        self,
        dataset: Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        self.seed = integer("seed", seed)
        self.rank = resolve_rank(rank)
        self.epoch = 0
        if not options.get("in_order", True):
            raise ValueError(mismatch("in_order", options["in_order"], "True, or timing would decide the order"))
        if (generator := options.pop("generator", None)) is not None:
            raise ValueError(mismatch("generator", generator, "None (pass seed instead)"))
        is_stream = isinstance(dataset, IterableDataset)
        if shuffle and not is_stream and options.get("sampler") is None and options.get("batch_sampler") is None:
            # RandomSampler's order depends on how often it was iterated before.
            options["sampler"], shuffle = DistributedSampler(dataset, 1, 0, seed=self.seed), None  # type: ignore[arg-type]
        super().__init__(dataset, batch_size, shuffle, generator=torch.Generator(), **options)
        self._seeder = _WorkerSeeder(self.seed, self.rank, self.worker_init_fn)
        self.worker_init_fn = self._seeder
        if self.persistent_workers:
            if is_stream or self.batch_sampler is None:
                raise ValueError(
                    "persistent_workers=True needs a map-style dataset and batching; "
                    "use a DataLoader over SeededStream or SeededDataset instead"
                )
            # DataLoader builds the batch sampler and then refuses assignments to it.
            vars(self)["batch_sampler"] = _ReseedingBatches(self.batch_sampler, self._seeder, self.num_workers)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch here, and on the sampler and dataset."""
        self.epoch = epoch_number(epoch)
        forward_epoch_to_parts(self, self.epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._seeder.epoch = self.epoch
        # get_worker_info().seed comes from this generator, and datasets seed their own generators with it.
        base_seed = mix(("base seed", self.seed, self.rank, self.epoch), 4)
        self.generator.manual_seed(int.from_bytes(base_seed, "little"))
        if self.num_workers:
            return super().__iter__()
        return iterate_privately(super().__iter__, *_worker_key(self.seed, self.rank, 0, self.epoch))


@dataclass
class _WorkerSeeder:
    seed: int
    rank: int
    user_init: Callable[[int], None] | None
    epoch: int = 0

    def __call__(self, worker_id: int) -> None:
        if self.user_init is not None:
            seed_globals("worker init", self.seed, self.rank, worker_id, self.epoch)
            self.user_init(worker_id)
        seed_worker(worker_id, seed=self.seed, rank=self.rank, epoch=self.epoch)


class _ReseedingBatches:
    """Sends each persistent worker its seed along with its first batch of the epoch.

    torch calls no hook when such a worker starts an epoch. A seed in shared memory could be picked up by a batch
    left over from an abandoned epoch; one that travels through the worker's own queue cannot.
    """

    def __init__(self, batches: Iterable[Iterable[Any]], seeder: _WorkerSeeder, num_workers: int) -> None:
        self._batches, self._seeder, self._num_workers = batches, seeder, num_workers

    def __iter__(self) -> Iterator[Iterable[Any]]:
        seeder, batches = self._seeder, iter(self._batches)
        for worker_id, indices in enumerate(itertools.islice(batches, self._num_workers)):
            yield _FirstBatch(indices, _worker_key(seeder.seed, seeder.rank, worker_id, seeder.epoch))
        yield from batches

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)


class _FirstBatch(list[Any]):
    """Indices that seed the worker which takes them off its queue, and arrive as a plain list."""

    def __init__(self, indices: Iterable[Any], key: tuple[KeyPart, ...]) -> None:
        super().__init__(indices)
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_on_arrival, (list(self), self._key)


def _seed_on_arrival(indices: list[Any], key: tuple[KeyPart, ...]) -> list[Any]:
    if get_worker_info() is not None:
        seed_globals(*key)
    return indices
