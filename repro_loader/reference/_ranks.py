"""Which rank and worker this code runs in, and agreement between ranks.

Frameworks make their process group late, so what was not given is looked up when it is needed, not when a piece is
built.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ._arguments import integer
from ._heritage import Heritage

# srun sets the first for each of its tasks. The second is also set in a batch script, which is a single task.
_SLURM_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


class Place(NamedTuple):
    rank: int
    world_size: int


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def known_place() -> Place | None:
    if in_process_group():
        return Place(dist.get_rank(), dist.get_world_size())
    inherited = _parents_place.inherited
    # Any other child may be a rank of its own, which says so in its variables.
    if "RANK" in os.environ and (inherited is None or get_worker_info() is None):
        return Place(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1")))
    return inherited


# A worker that was not forked has no process group, and a forkserver's has the environment of when that started.
_parents_place: Heritage[Place] = Heritage(known_place)


def current_place() -> Place:
    if (place := known_place()) is not None:
        return place
    counts = ("WORLD_SIZE", *(_SLURM_COUNTS if "SLURM_PROCID" in os.environ else ()))
    name = next((name for name in counts if name in os.environ), None)
    if name is not None and int(os.environ[name]) > 1:
        raise ValueError(
            f"the rank is not known: {name}={os.environ[name]}, but there is no process group and no RANK. Use this "
            "piece once the group exists (in Lightning, in train_dataloader), or pass rank and num_replicas"
        )
    return Place(0, 1)


def has_other_ranks() -> bool:
    return (known_place() or Place(0, 1)).world_size > 1


def resolve_rank(rank: int | None) -> int:
    return current_place().rank if rank is None else integer("rank", rank, 0)


class HasRank:
    """A piece that mixes the rank into its seeds."""

    _given_rank: int | None

    @property
    def rank(self) -> int:
        return resolve_rank(self._given_rank)

    @rank.setter
    def rank(self, rank: int | None) -> None:
        self._given_rank = None if rank is None else integer("rank", rank, 0)


class Replica:
    """A piece that takes one rank's share of the data."""

    def _take_place(self, num_replicas: int | None, rank: int | None) -> None:
        self._given_replicas = None if num_replicas is None else integer("num_replicas", num_replicas, 1)
        self._given_rank = None if rank is None else integer("rank", rank, 0)
        self._place: Place | None = None
        if num_replicas is not None or known_place() is not None:
            self._place = self._find_place()

    def _find_place(self) -> Place:
        if self._place is not None:
            return self._place
        replicas, rank = self._given_replicas or current_place().world_size, self._given_rank
        if rank is None and replicas > 1 and known_place() is None:
            raise ValueError(f"rank must be given with num_replicas={replicas}: there is no process group to ask")
        place = Place(integer("rank", resolve_rank(rank) if replicas > 1 else rank or 0, 0, replicas - 1), replicas)
        self._place = None if known_place() is None else place
        return place

    @property
    def reads_all_by_default(self) -> bool:
        """Tell whether it takes all the data, and no ``rank`` says that this is meant."""
        return self.num_replicas == 1 and self._given_rank is None

    @property
    def num_replicas(self) -> int:
        return self._find_place().world_size

    @property
    def rank(self) -> int:
        return self._find_place().rank


def offer_seed(name: str, seed: int) -> str | None:
    """Return the key of the first rank's seed for the sampler ``name``, or None if this rank's own seed holds.

    A collective would hang where the ranks take turns, as under ``main_process_first()``. So the first rank leaves its
    seed in the process group's store and goes on, and each other rank fetches it when it first needs it.
    """
    store = dist.distributed_c10d._get_default_store()
    turn = store.add(f"repro-loader/turns/{name}/{dist.get_rank()}", 1)
    key = f"repro-loader/seeds/{name}/{turn}"
    if dist.get_rank() == 0:
        store.set(key, str(seed))
    # In a fake group, the other ranks do not exist.
    return key if dist.get_rank() and dist.get_backend() != "fake" else None


def fetch_seed(key: str) -> int:
    return int(dist.distributed_c10d._get_default_store().get(key))


def sync_random_seed(seed: int | None = None, *, group: dist.ProcessGroup | None = None) -> int:
    """Return the first rank's ``seed`` on every rank of ``group``, all of which must make this call.

    ``None`` stands for ``torch.initial_seed()``: it follows ``torch.manual_seed``, is random in an unseeded
    process, and advances no generator. With no process group, the seed is this process's own.
    """
    seeds = [torch.initial_seed() if seed is None else integer("seed", seed)]
    if in_process_group():
        dist.broadcast_object_list(seeds, src=0 if group is None else dist.get_global_rank(group, 0), group=group)
    return seeds[0]
