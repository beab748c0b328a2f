"""Giving each worker a random stream of its own, anew in every pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from .._arguments import epoch_number, integer
from .._epochs.epoch import UNTOLD
from .._epochs.passes import Piece, Plan
from .._epochs.reading import Reading
from .._random.generators import mix, seed_globals
from .._ranks import HasRank, resolve_rank


def seed_worker(worker_id: int, *, seed: int | None = None, rank: int | None = None, epoch: int = 0) -> None:
    """Seed ``random``, NumPy and torch from ``(seed, rank, worker_id, epoch)``. Use it as ``worker_init_fn``.

    ``seed`` defaults to the one that torch drew for this worker, which is new each time workers start. ``rank``
    defaults to that of the process that started the worker.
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


class WorkerSeeder(Piece, HasRank):
    """The ``worker_init_fn``. It also works in a loader that a framework has built from the parts."""

    def __init__(self, seed: int, rank: int | None, user_init: Callable[[int], None] | None) -> None:
        super().__init__(draws=True)
        self._clock.piece = "FixedWorkerLoader"
        self.seed, self.user_init = seed, user_init
        self.rank = rank
        self.epoch = UNTOLD
        # A pass is announced by the loader, by the start of its workers and by its batches. The first one counts.
        self.is_ready = False

    def begin_pass(self, reading: Reading) -> None:
        if not self.is_ready:
            self._check_pass(reading)
            self.epoch = self._clock.choose(reading)
            self.is_ready = True

    def _make_plan(self, reading: Reading, told: object = None) -> Plan:
        try:
            self.begin_pass(reading)
        except (RuntimeError, ValueError) as error:
            return Plan(refusal=error.with_traceback(None))
        self.is_ready = reading.loader.persistent_workers
        return Plan(self.epoch)

    def key(self, worker_id: int) -> tuple[str, int, int, int, int]:
        return _worker_key(self.seed, self.rank, worker_id, self.epoch.key)

    def settings(self) -> tuple[int, int, int]:
        return self.seed, self.rank, self.epoch.key

    def base_generator(self) -> torch.Generator:
        """Return the source of ``get_worker_info().seed``, with which datasets seed their own generators."""
        entropy = mix(("base seed", *self.settings()), 4)
        return torch.Generator().manual_seed(int.from_bytes(entropy, "little"))

    def __call__(self, worker_id: int) -> None:
        if self._workers_plan is not None and self._workers_plan.refusal is not None:
            raise self._workers_plan.refusal
        if (info := get_worker_info()) is not None:
            # This is what torch has drawn already, unless the loader was rebuilt. The class is frozen.
            base_seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.base_generator())
            object.__setattr__(info, "seed", int(base_seed) + worker_id)
        if self.user_init is not None:
            seed_globals("worker init", self.seed, self.rank, worker_id, self.epoch.key)
            self.user_init(worker_id)
        seed_globals(*self.key(worker_id))


class ReseedingBatches:
    """Sends the seeds of a pass along with its batches, for persistent workers.

    torch calls no hook when such a worker starts an epoch. A seed in shared memory could be picked up by a batch
    left over from an abandoned epoch; one that travels through the worker's own queue cannot. Every batch carries
    it, because accelerate may drop any of them.
    """

    def __init__(self, batches: Iterable[Iterable[Any]], seeder: WorkerSeeder) -> None:
        self._batches, self._seeder = batches, seeder

    def __iter__(self) -> Iterator[Iterable[Any]]:
        self._seeder.begin_pass(Reading.find())
        self._seeder.is_ready = False
        seeds = _PassSeeds(next(_pass_numbers), *self._seeder.settings())
        for indices in self._batches:
            yield _SeededBatch(indices, seeds)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)


class _PassSeeds(NamedTuple):
    number: int
    seed: int
    rank: int
    epoch: int


_pass_numbers = itertools.count()
_latest_in_this_worker: _PassSeeds | None = None


class _SeededBatch(list[Any]):
    """Indices that arrive in a worker as a plain list, and seed it if they are its first of the pass."""

    def __init__(self, indices: Iterable[Any], seeds: _PassSeeds) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __getitem__(self, key: Any) -> Any:
        # accelerate's split_batches gives each process a slice.
        value = super().__getitem__(key)
        return _SeededBatch(value, self._seeds) if isinstance(key, slice) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_on_arrival, (list(self), self._seeds)


def _seed_on_arrival(indices: list[Any], seeds: _PassSeeds) -> list[Any]:
    global _latest_in_this_worker
    info = get_worker_info()
    if info is not None and seeds != _latest_in_this_worker:
        _latest_in_this_worker = seeds
        seed_globals(*_worker_key(seeds.seed, seeds.rank, info.id, seeds.epoch))
    return indices
