"""Shared memory in few files, since each costs a descriptor and a process may have only 1,024."""

from __future__ import annotations

import os
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_SMALLEST_BLOCK = 64 * 1024
# So many blocks are made to measure. Each further one has room for more requests of its size than the one before.
_EXACT_BLOCKS = 8
_MOST_SPARE_BYTES = 64 * 1024 * 1024
_ALIGNMENT = 64


class SharedBytes:
    """Bytes that forked and spawned children share with this process. ``pickle`` and ``copy`` give private ones.

    They are part of a block, which is freed with its last part. Space is never used twice, because a child may
    still be reading what its parent has dropped.
    """

    def __init__(self, array: NDArray[np.uint8], place: tuple[torch.Tensor, int] | None = None) -> None:
        self.array = array
        self._place = place

    @classmethod
    def zeros(cls, size: int) -> SharedBytes:
        # A forked child must not hand out the space that its parent will.
        pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
        return _part_of(*pool.take(size), size)

    def share(self) -> None:
        """Move these bytes into shared memory, unless they are there."""
        if self._place is None:
            vars(self).update(vars(self.shared_copy()))

    def shared_copy(self) -> SharedBytes:
        copy = SharedBytes.zeros(self.array.size)
        copy.array[:] = self.array
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBytes, (self.array,)


def _part_of(block: torch.Tensor, offset: int, size: int) -> SharedBytes:
    return SharedBytes(block.numpy()[offset : offset + size], (block, offset))


def _reduce_to_handle(data: SharedBytes) -> tuple[Any, ...]:
    # Moving them lets every further worker have the same copy.
    data.share()
    assert data._place is not None
    return _part_of, (*data._place, data.array.size)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[weakref.ref[torch.Tensor]] = []
        self._used = 0

    def take(self, size: int) -> tuple[torch.Tensor, int]:
        size += -size % _ALIGNMENT
        with self._lock:
            block = self._blocks[-1]() if self._blocks else None
            if block is None or self._used + size > len(block):
                block = self._add_block(size)
            self._used += size
            return block, self._used - size

    def _add_block(self, size: int) -> torch.Tensor:
        self._blocks = [block for block in self._blocks if block() is not None]
        further_requests = max(len(self._blocks) - _EXACT_BLOCKS, 0)
        capacity = max(size + min(size * further_requests, _MOST_SPARE_BYTES), _SMALLEST_BLOCK)
        # New shared memory is zero. share_memory_() would copy on OpenMP's threads, which hangs in a forked rank.
        storage = torch.UntypedStorage._new_shared(capacity)  # type: ignore[no-untyped-call]
        block = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self._blocks.append(weakref.ref(block))
        self._used = 0
        return block


_pools: dict[int, _Pool] = {}
ForkingPickler.register(SharedBytes, _reduce_to_handle)
