"""Beginning a pass for all the pieces in it, and giving each its epoch wherever it is read.

With workers, a pass begins in the rank just before the first one starts, and each piece takes its plan along. With
none, it begins at the first read.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from .._arguments import length_if_any
from .._frameworks import accelerate, find_reader, torch_loaders
from .._frameworks.reader import Reader
from .._parts import forward_epoch, parts_of
from .clock import Clock, count_of, leader_of
from .epoch import UNTOLD, Epoch, EpochCell, Origin


@dataclass
class Plan:
    """What one piece is to do in one pass."""

    # None until it has been fetched from `announced`, where the rank names each pass.
    epoch: Epoch | None = None
    announced: EpochCell | None = None
    # A refusal waits for the first read, since an exception in a fork hook would be ignored.
    refusal: Exception | None = None
    # The same for want of an epoch, which a call of set_epoch inside the pass can still cure.
    needs_epoch: Exception | None = None
    is_being_read: bool = False
    # Persistent workers count the passes that the rank does not name, and the loop may or may not count alike.
    is_persistent: bool = False
    has_count: bool = False
    can_be_saved: bool = False
    # Whether a stream is to give its iterator a state, and how often it has been read to its end in this pass.
    saves_position: bool = False
    rounds: int = 0


class Piece:
    """Something that a loader reads and that needs the epoch of the pass."""

    def __init__(self, seed: int | None, *, shuffles: bool = False) -> None:
        self._clock = Clock(type(self).__name__.lstrip("_"), seed, shuffles=shuffles)
        # In the rank, the plan for the workers that are starting. In a worker, that of its current pass.
        self._workers_plan: Plan | None = None
        self._fetcher: weakref.ref[Any] | None = None

    def _check_pass(self, reader: Reader) -> None:
        """Raise if this pass cannot be right. It is called in the rank."""
        if self._clock.draws or isinstance(self, IterableDataset):
            reader.require_sound_resume()

    def _take_epoch(self, number: int) -> None:
        """Take the program's epoch, also for a pass that has not read this yet and for the pass of a worker."""
        epoch = Epoch(number, Origin.SET)
        if get_worker_info() is not None and (own_plan := self._workers_plan) is not None:
            own_plan.epoch, own_plan.needs_epoch = epoch, None
        for iterator, plans in list(_passes.items()) if get_worker_info() is None else ():
            if (plan := plans.get(self._clock)) is None or plan.is_being_read:
                continue
            if not torch_loaders.has_workers(iterator):
                plan.epoch, plan.needs_epoch = epoch, None
            elif torch_loaders.has_undelivered_batches(iterator) and not torch_loaders.batches_delivered(iterator):
                self._require_same_number(number, plan)
        self._clock.set(number)

    def _require_same_number(self, number: int, plan: Plan) -> None:
        begun = self._clock.own or (plan.announced and plan.announced.get()) or plan.epoch
        if begun and begun.number != number and self._clock.draws:
            raise RuntimeError(
                f"set_epoch({number}) comes too late: workers are already reading {self._clock.name} in epoch "
                f"{begun.number}. Call it before iter(loader) (in Lightning, first in train_dataloader)"
            )

    def _hear_accelerate(self, prepared: Any) -> None:
        """A pass reads accelerate's count by itself, but persistent workers begin theirs unseen."""
        iterator = torch_loaders.kept_iterator(prepared)
        self._clock.hear_count(prepared.iteration, torch_loaders.progress(iterator))
        plan = _passes[iterator].get(self._clock) if iterator in _passes else None
        reader = find_reader(prepared.dataset, accelerate.indices_of(prepared))
        if plan is not None and plan.is_persistent and plan.announced is not None and leader_of(reader) is None:
            plan.announced.set(self._clock.choose(reader))
            self._clock.guard.watch(iterator)

    def _plan(self) -> Plan | None:
        """Return the plan of the pass that is reading this, if a loader is."""
        if get_worker_info() is not None:
            return self._plan_in_worker()
        if (iterator := torch_loaders.running_iterator()) is None:
            return None
        plans = _passes[iterator] if iterator in _passes else _begin_pass(find_reader())
        if self._clock not in plans:
            # The piece was built during the pass, or is hidden in a closure.
            told = self._clock.cell.get()
            plans[self._clock] = self._make_plan(find_reader()) if told is None else Plan(told)
        return plans[self._clock]

    def _epoch_to_read(self) -> Epoch:
        if (plan := self._plan()) is None:
            count = None if self._clock.own else find_reader().count
            return (self._clock.cell.get() or UNTOLD) if count is None else Epoch(count)
        if (refusal := plan.refusal or plan.needs_epoch) is not None:
            # A copy is raised, or the plan would hold the traceback and with it the loader.
            raise type(refusal)(*refusal.args)
        plan.epoch = plan.epoch or (plan.announced and plan.announced.get()) or UNTOLD
        plan.is_being_read = True
        return plan.epoch

    def _make_plan(self, reader: Reader) -> Plan:
        self._clock.accelerates_call = None
        plan = Plan(
            is_persistent=getattr(reader.loader, "persistent_workers", False),
            has_count=reader.has_framework or bool(count_of(reader)),
            can_be_saved=reader.can_be_saved,
        )
        if reader.can_be_saved and reader.dataset is self and not reader.edits_state:
            plan.saves_position = not torch_loaders.lacks_stream_state(reader.restored)
        try:
            self._check_pass(reader)
        except Exception as error:
            plan.refusal = error.with_traceback(None)
        try:
            self._plan_epochs(plan, reader)
        except RuntimeError as error:
            plan.needs_epoch = error.with_traceback(None)
        return plan

    def _plan_epochs(self, plan: Plan, reader: Reader) -> None:
        clock = self._clock
        if (leader := leader_of(reader)) is not None and clock.own is None:
            # A sampler restores its state, and so learns its epoch, after the workers have started.
            plan.announced = leader._announced
            return
        plan.epoch = clock.choose(reader)
        clock.guard.watch(reader.iterator)
        if not plan.is_persistent:
            return
        follows = not plan.has_count and clock.cell.get() is not None
        plan.announced = clock.cell if follows else EpochCell()
        if (
            follows
            or clock.own
            or not clock.draws
            or not reader.restored
            or (reader.edits_state and reader.dataset is self)
        ):
            return
        left = (length_if_any(reader.indices) or 0) - torch_loaders.batches_saved(reader.restored)
        misses_a_pass = left < reader.loader.num_workers and not isinstance(reader.dataset, IterableDataset)
        if misses_a_pass or reader.restores_finished_pass:
            raise RuntimeError(
                f"persistent workers would miscount the epochs of {clock.name} after this resume at the end "
                "of a pass. Call its set_epoch before every epoch, or use a reference sampler"
            )

    def _plan_in_worker(self) -> Plan:
        if (plan := self._workers_plan) is None:
            plan = self._workers_plan = Plan(self._clock.cell.get(), self._clock.cell, is_persistent=True)
            if plan.epoch is None and self._clock.draws:
                plan.needs_epoch = RuntimeError(
                    f"{self._clock.name} was built in a worker or is no attribute of the loader's dataset, so no epoch "
                    "reaches it and it would repeat its draws. Call its set_epoch before every epoch"
                )
        if plan.is_persistent and (fetcher := torch_loaders.running_fetcher()) is not None:
            if self._fetcher is not None and self._fetcher() is not fetcher:
                self._begin_next_pass(plan)
            self._fetcher = weakref.ref(fetcher)
        return plan

    def _begin_next_pass(self, plan: Plan) -> None:
        """Move a persistent worker on to its next pass."""
        previous, plan.rounds = plan.epoch or UNTOLD, 0
        plan.epoch = self._clock.own or (plan.announced.get() if plan.announced else None)
        if plan.epoch is not None:
            plan.needs_epoch = None
            return
        plan.epoch = previous._replace(number=previous.number + 1)
        if not plan.has_count:
            self._clock.require_countable(can_be_saved=plan.can_be_saved)

    def __getstate__(self) -> dict[str, Any]:
        _before_a_worker_starts()
        return {**vars(self), "_fetcher": None}


def pieces_in(root: object) -> Iterator[Piece]:
    return (part for part in parts_of(root) if isinstance(part, Piece))


def set_epoch_in(*roots: object, epoch: int) -> None:
    """Pass the program's epoch on, also to the pieces in containers that have no ``set_epoch``."""
    forward_epoch(*roots, epoch=epoch)
    for piece in (piece for root in roots for piece in pieces_in(root)):
        piece._take_epoch(epoch)


def lead(root: object, epoch: Epoch) -> None:
    """Offer ``epoch`` to the pieces in ``root`` whose epoch the program does not set itself."""
    for piece in pieces_in(root):
        if epoch.origin is Origin.COUNTED and epoch.key and piece._clock.own is None:
            piece._clock.require_countable(can_be_saved=False)
        piece._clock.follow(epoch)
        if get_worker_info() is not None and piece._clock.own is None:
            piece._workers_plan = Plan(epoch)


# Plans are keyed by the piece's clock, as a subclass of the piece may define equality and so have no hash.
_passes: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Clock, Plan]] = weakref.WeakKeyDictionary()


def _begin_pass(reader: Reader) -> weakref.WeakKeyDictionary[Clock, Plan]:
    plans = _passes[reader.iterator] = weakref.WeakKeyDictionary()
    # A FixedWorkerLoader seeds its workers through worker_init_fn, which accelerate hands on to the loader it builds.
    for piece in (*pieces_in(reader.dataset), *pieces_in(getattr(reader.loader, "worker_init_fn", None))):
        plans[piece._clock] = piece._make_plan(reader)
        if torch_loaders.has_workers(reader.iterator):
            piece._workers_plan = plans[piece._clock]
    return plans


def _before_a_worker_starts() -> None:
    iterator = torch_loaders.running_iterator() if EpochCell.living and get_worker_info() is None else None
    if torch_loaders.has_workers(iterator) and iterator not in _passes and (reader := find_reader()).loader is not None:
        _begin_pass(reader)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_worker_starts)
