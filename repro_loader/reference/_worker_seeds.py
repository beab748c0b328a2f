"""Giving each worker a random stream of its own, anew in every pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from . import _frameworks
from ._arguments import epoch_number, integer
from ._epoch import Epoch
from ._forking import prepared_before_each_fork
from ._generators import mix, seed_globals
from ._ranks import Rank, resolve_rank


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


class WorkerSeeder:
    """The ``worker_init_fn``. It also works in a loader that a framework has built from the parts."""

    def __init__(self, seed: int, rank: Rank, user_init: Callable[[int], None] | None) -> None:
        self.seed, self.rank, self.user_init = seed, rank, user_init
        self.epoch = Epoch("FixedWorkerLoader")
        self._epoch_of_pass = 0
        _seeders.add(self)

    def begin_pass(self) -> None:
        self.epoch.follow_framework(_frameworks.current_epoch())
        self._epoch_of_pass = self.epoch.get()

    def key(self, worker_id: int) -> tuple[str, int, int, int, int]:
        return _worker_key(self.seed, self.rank.get(), worker_id, self._epoch_of_pass)

    def settings(self) -> tuple[int, int, int]:
        return self.seed, self.rank.get(), self._epoch_of_pass

    def base_generator(self) -> torch.Generator:
        """Return the source of ``get_worker_info().seed``, with which datasets seed their own generators."""
        entropy = mix(("base seed", *self.settings()), 4)
        return torch.Generator().manual_seed(int.from_bytes(entropy, "little"))

    def __call__(self, worker_id: int) -> None:
        if (info := get_worker_info()) is not None:
            # This is what torch has drawn already, unless the loader was rebuilt. The class is frozen.
            base_seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.base_generator())
            object.__setattr__(info, "seed", int(base_seed) + worker_id)
        if self.user_init is not None:
            seed_globals("worker init", self.seed, self.rank.get(), worker_id, self._epoch_of_pass)
            self.user_init(worker_id)
        seed_globals(*self.key(worker_id))

    def before_a_worker_starts(self) -> None:
        if getattr(_frameworks.starting_loader(), "worker_init_fn", None) is self:
            self.begin_pass()

    def __getstate__(self) -> dict[str, Any]:
        self.before_a_worker_starts()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _seeders.add(self)


_seeders = prepared_before_each_fork(WorkerSeeder.before_a_worker_starts)


class ReseedingBatches:
    """Sends the seeds of a pass along with its batches, for persistent workers.

    torch calls no hook when such a worker starts an epoch. A seed in shared memory could be picked up by a batch
    left over from an abandoned epoch; one that travels through the worker's own queue cannot. Every batch carries
    it, because accelerate may drop any of them.
    """

    def __init__(self, batches: Iterable[Iterable[Any]], seeder: WorkerSeeder) -> None:
        self._batches, self._seeder = batches, seeder

    def __iter__(self) -> Iterator[Iterable[Any]]:
        self._seeder.begin_pass()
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
