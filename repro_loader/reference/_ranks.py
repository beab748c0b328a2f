"""Which rank and worker this code runs in, and agreement between ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ._arguments import integer


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def resolve_rank(rank: int | None) -> int:
    if rank is not None:
        return integer("rank", rank, 0)
    # A spawned worker has no process group, but it inherits torchrun's variables.
    return dist.get_rank() if in_process_group() else int(os.environ.get("RANK", "0"))


def resolve_replicas(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas is None:
        num_replicas = dist.get_world_size() if in_process_group() else int(os.environ.get("WORLD_SIZE", "1"))
    num_replicas = integer("num_replicas", num_replicas, 1)
    if rank is None and num_replicas == 1:
        return 1, 0
    if rank is None and not in_process_group() and "RANK" not in os.environ:
        raise ValueError(f"rank must be given with num_replicas={num_replicas}: there is no process group to ask")
    return num_replicas, integer("rank", resolve_rank(rank), 0, num_replicas - 1)


def worker_and_count() -> tuple[int, int]:
    """Return this worker's id and the worker count. A process that loads for itself is worker 0 of 1."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def sync_random_seed(seed: int | None = None, *, group: dist.ProcessGroup | None = None) -> int:
    """Return the first rank's ``seed`` on every rank of ``group``, all of which must make this call.

    ``None`` stands for ``torch.initial_seed()``: it follows ``torch.manual_seed``, is random in an unseeded
    process, and advances no generator. With no process group, the seed is this process's own.
    """
    seeds = [torch.initial_seed() if seed is None else integer("seed", seed)]
    if in_process_group():
        dist.broadcast_object_list(seeds, group=group, group_src=0)
    return seeds[0]
