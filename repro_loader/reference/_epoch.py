"""Getting the epoch number to wrapped objects and to workers that are already running."""

from __future__ import annotations

import multiprocessing
import os
import weakref
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset

from ._arguments import epoch_number


def forward_epoch(target: object, epoch: int) -> None:
    """Call ``set_epoch`` on ``target`` or, where it has none, on whatever it wraps."""
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)
    else:
        forward_epoch_to_parts(target, epoch)


def forward_epoch_to_parts(target: object, epoch: int) -> None:
    if isinstance(target, ConcatDataset | ChainDataset):
        parts: list[object] = list(target.datasets)
    else:
        parts = [getattr(target, name, None) for name in ("batch_sampler", "sampler", "dataset")]
    for part in parts:
        if part is not None and part is not target:
            forward_epoch(part, epoch)


class SharedEpoch:
    """An epoch number that a rank sets and its workers read, persistent ones too.

    Ranks that got the object from one parent move through epochs at their own pace, so each takes a cell of its
    own before it writes or starts workers.
    """

    def __init__(self) -> None:
        self._allocate(0)
        self._forwarded: int | None = None
        _instances.add(self)

    def get(self) -> int:
        return int(self._view[0])

    def set(self, epoch: int, wrapped: object = None) -> None:
        epoch = epoch_number(epoch)
        self._take_ownership()
        self._view[0], self._view[1] = epoch, True
        forward_epoch(wrapped, epoch)
        self._forwarded = epoch

    def catch_up(self, wrapped: object) -> int:
        """Return the epoch, first passing it to this process's copy of ``wrapped`` if that is behind."""
        epoch = self.get()
        if epoch != self._forwarded and self._view[1]:
            forward_epoch(wrapped, epoch)
            self._forwarded = epoch
        return epoch

    def _allocate(self, epoch: int, was_set: int = False) -> None:
        self._cell = torch.tensor([epoch, was_set], dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
        self._view = self._cell.numpy().data
        self._owner: int | None = os.getpid()

    def _take_ownership(self) -> None:
        if self._owner != os.getpid():
            self._allocate(*self._view.tolist())

    def _before_starting_a_child(self) -> None:
        # Workers are daemons, and must keep following their rank.
        if not multiprocessing.current_process().daemon:
            self._take_ownership()

    def __getstate__(self) -> dict[str, Any]:
        self._before_starting_a_child()
        return {"cell": self._cell, "forwarded": self._forwarded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cell, self._forwarded = state["cell"], state["forwarded"]
        self._view = self._cell.numpy().data
        self._owner = None
        _instances.add(self)


_instances: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


def _before_fork() -> None:
    for instance in list(_instances):
        instance._before_starting_a_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
