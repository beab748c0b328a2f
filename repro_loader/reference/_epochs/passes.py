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

from .. import _frameworks
from .._arguments import epoch_number, length_if_any
from .._frameworks import accelerate, torch_loaders
from .._parts import parts_of
from .clock import Clock
from .epoch import UNTOLD, Epoch, EpochCell, Origin
from .reading import Reading


@dataclass
class Plan:
    """What one piece is to do in one pass."""

    # None until a worker has fetched it from `announced`.
    epoch: Epoch | None = None
    # A refusal waits for the first read, since an exception in a fork hook would be ignored.
    refusal: Exception | None = None
    # The same for want of an epoch, which a call of set_epoch inside the pass can still cure.
    needs_epoch: Exception | None = None
    # Where the rank announces each pass to the workers. While that is empty, persistent ones count for themselves.
    announced: EpochCell | None = None
    is_persistent: bool = False
    has_count: bool = False
    can_be_saved: bool = False
    # Whether a stream is to give its iterator a state, and how often it has been read to its end in this pass.
    saves_position: bool = False
    rounds: int = 0


class Piece:
    """Something that a loader reads and that needs the epoch of the pass."""

    def __init__(self, *, draws: bool, shuffles: bool = False) -> None:
        self._clock = Clock(type(self).__name__.lstrip("_"), draws=draws, shuffles=shuffles)
        # In the rank, the plan for the workers that are starting. In a worker, that of its current pass.
        self._workers_plan: Plan | None = None
        self._fetcher: weakref.ref[Any] | None = None

    def _check_pass(self, reading: Reading) -> None:
        """Raise if this pass cannot be right. It is called in the rank."""
        if self._clock.draws:
            reading.loop.require_resumable(reading.dataset, reading.restored)

    def _tell_epoch(self, number: int) -> bool:
        """Take a call of ``set_epoch``, and tell whether it was the program's own."""
        number = epoch_number(number)
        if get_worker_info() is None and accelerate.is_relaying_set_epoch():
            self._hear_accelerate()
            return False
        self._revise_plans(Epoch(number, Origin.SET))
        self._clock.set(number)
        return True

    def _hear_accelerate(self) -> None:
        """A pass reads accelerate's count by itself, but persistent workers begin theirs unseen."""
        prepared = accelerate.starting_loader()
        for piece in pieces_in(self):
            if not _frameworks.is_passing_its_count():
                piece._clock.trust_count()
            elif prepared is not None and torch_loaders.persistent_iterator(prepared) is not None:
                plans = _passes.get(torch_loaders.persistent_iterator(prepared))
                plan = None if plans is None else plans.get(piece._clock)
                reading = Reading(_frameworks.running_loop(), prepared.dataset, prepared.batch_sampler)
                if plan is not None and plan.announced is not None and reading.leader is None:
                    plan.announced.set(piece._clock.choose(reading))

    def _revise_plans(self, epoch: Epoch) -> None:
        """A pass takes a new epoch if it has not read yet, or if the call comes from a dataset inside it."""
        if get_worker_info() is not None:
            own_plan = self._enter_workers_pass(Plan(epoch))
            own_plan.epoch, own_plan.needs_epoch = epoch, None
            return
        running = torch_loaders.running_iterator()
        for iterator, plans in list(_passes.items()):
            plan = plans.get(self._clock)
            if plan is None or (iterator is not running and torch_loaders.has_delivered(iterator)):
                continue
            if not torch_loaders.has_workers(iterator):
                plan.epoch, plan.needs_epoch = epoch, None
            elif self._clock.draws and not plan.needs_epoch and torch_loaders.has_undelivered_batches(iterator):
                self._require_same_number(epoch, plan)

    def _require_same_number(self, epoch: Epoch, plan: Plan) -> None:
        begun = self._clock.own or (plan.announced and plan.announced.get()) or plan.epoch
        if begun and begun.number != epoch.number:
            raise RuntimeError(
                f"set_epoch({epoch.number}) comes too late: workers are already reading {self._clock.piece} in epoch "
                f"{begun.number}. Call it before iter(loader) (in Lightning, first in train_dataloader)"
            )

    def _follow(self, epoch: Epoch) -> None:
        if epoch.origin is Origin.COUNTED and epoch.key and self._clock.own is None:
            self._clock.require_countable(can_be_saved=False)
        self._clock.follow(epoch)
        if get_worker_info() is not None and self._clock.own is None:
            self._enter_workers_pass(Plan(epoch)).epoch = epoch

    def _plan(self) -> Plan | None:
        """Return the plan of the pass that is reading this, if a loader is."""
        if get_worker_info() is not None:
            return self._enter_workers_pass(self._workers_plan or self._plan_out_of_sight())
        if (iterator := torch_loaders.running_iterator()) is None:
            return None
        plans = _passes[iterator] if iterator in _passes else _begin_pass(Reading.find())
        if self._clock not in plans:
            # The piece was built during the pass, or is hidden in a closure.
            plans[self._clock] = self._make_plan(Reading.find(), told=self._clock.cell.get())
        return plans[self._clock]

    def _epoch_to_read(self) -> Epoch:
        if (plan := self._plan()) is None:
            return self._epoch_without_a_loader()
        if (refusal := plan.refusal or plan.needs_epoch) is not None:
            # A copy is raised, or the plan would hold the traceback and with it the loader.
            raise type(refusal)(*refusal.args)
        if plan.epoch is None and plan.announced is not None:
            plan.epoch = plan.announced.get()
        return plan.epoch or UNTOLD

    def _epoch_without_a_loader(self) -> Epoch:
        if (own := self._clock.own) is not None:
            return own
        count = _frameworks.running_loop().count()
        return (self._clock.cell.get() or UNTOLD) if count is None else Epoch(count)

    def _plan_out_of_sight(self) -> Plan:
        """Plan for a piece that the rank could not find in the loader's dataset."""
        plan = Plan(self._clock.cell.get(), announced=self._clock.cell, is_persistent=True)
        if plan.epoch is None and self._clock.draws:
            plan.needs_epoch = RuntimeError(
                f"{self._clock.piece} was built in a worker or is no attribute of the loader's dataset, so no epoch "
                "reaches it and it would repeat its draws. Call its set_epoch before every epoch"
            )
        return plan

    def _enter_workers_pass(self, first: Plan) -> Plan:
        plan = self._workers_plan = self._workers_plan or first
        if not plan.is_persistent or (fetcher := torch_loaders.running_fetcher()) is None:
            return plan
        if self._fetcher is not None and self._fetcher() is not fetcher:
            self._begin_next_pass(plan)
        self._fetcher = weakref.ref(fetcher)
        return plan

    def _begin_next_pass(self, plan: Plan) -> None:
        """Move a persistent worker on to its next pass."""
        previous, plan.rounds = plan.epoch or UNTOLD, 0
        plan.epoch = self._clock.own or (plan.announced.get() if plan.announced else None)
        if plan.epoch is None:
            plan.epoch = Epoch(previous.number + 1, previous.origin, 0 if plan.has_count else previous.repeat)
            try:
                if not plan.has_count:
                    self._clock.require_countable(can_be_saved=plan.can_be_saved)
            except RuntimeError as error:
                plan.needs_epoch = error.with_traceback(None)
        else:
            plan.needs_epoch = None

    def _make_plan(self, reading: Reading, told: Epoch | None = None) -> Plan:
        restored, has_workers = reading.restored, torch_loaders.has_workers(reading.iterator)
        plan = Plan(
            is_persistent=getattr(reading.loader, "persistent_workers", False),
            has_count=reading.loop.count() is not None or bool(reading.samplers_number),
            can_be_saved=reading.can_be_saved,
            saves_position=reading.can_be_saved
            and reading.dataset is self
            and not reading.loop.edits_loader_state
            and not (restored and torch_loaders.lacks_stream_state(restored)),
        )
        try:
            self._check_pass(reading)
        except Exception as error:
            plan.refusal = error.with_traceback(None)
        try:
            if has_workers and reading.leader is not None and self._clock.own is None:
                # A sampler restores its state, and so learns its epoch, after the workers have started.
                plan.announced = reading.leader.cell_for_workers()
            else:
                plan.epoch = told or self._clock.choose(reading)
                self._plan_later_passes(plan, reading)
        except RuntimeError as error:
            plan.needs_epoch = error.with_traceback(None)
        return plan

    def _plan_later_passes(self, plan: Plan, reading: Reading) -> None:
        if not plan.is_persistent:
            return
        follows = not plan.has_count and self._clock.cell.get() is not None
        plan.announced = self._clock.cell if follows else EpochCell()
        if follows or self._clock.own or not self._clock.draws or reading.restored is None:
            return
        is_stream = isinstance(reading.dataset, IterableDataset)
        left = (length_if_any(reading.loader) or 0) - torch_loaders.batches_delivered(reading.restored)
        misses_a_pass = not is_stream and left < reading.loader.num_workers
        is_announced = reading.loop.edits_loader_state and reading.dataset is self
        if (misses_a_pass or torch_loaders.pass_was_over(reading.restored)) and not is_announced:
            raise RuntimeError(
                f"persistent workers would miscount the epochs of {self._clock.piece} after this resume at the end "
                "of a pass. Call its set_epoch before every epoch, or use a reference sampler"
            )

    def __getstate__(self) -> dict[str, Any]:
        _before_a_worker_starts()
        return {**vars(self), "_fetcher": None}


def pieces_in(root: object) -> Iterator[Piece]:
    return (part for part in parts_of(root) if isinstance(part, Piece))


def lead(root: object, epoch: Epoch) -> None:
    """Offer ``epoch`` to the pieces in ``root`` whose epoch the program does not set itself."""
    for piece in pieces_in(root):
        piece._follow(epoch)


# Plans are keyed by the piece's clock, as a subclass of the piece may define equality and so have no hash.
_passes: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Clock, Plan]] = weakref.WeakKeyDictionary()


def _begin_pass(reading: Reading) -> weakref.WeakKeyDictionary[Clock, Plan]:
    plans = _passes[reading.iterator] = weakref.WeakKeyDictionary()
    # A FixedWorkerLoader seeds its workers through worker_init_fn, which accelerate hands on to the loader it builds.
    for piece in (*pieces_in(reading.dataset), *pieces_in(getattr(reading.loader, "worker_init_fn", None))):
        plans[piece._clock] = piece._make_plan(reading)
        if torch_loaders.has_workers(reading.iterator):
            piece._workers_plan = plans[piece._clock]
    return plans


def _before_a_worker_starts() -> None:
    iterator = torch_loaders.running_iterator() if EpochCell.living and get_worker_info() is None else None
    if torch_loaders.has_workers(iterator) and iterator not in _passes:
        reading = Reading.find()
        if reading.loader is not None:
            _begin_pass(reading)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_worker_starts)
