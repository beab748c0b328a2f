"""Take a pipeline through its epochs: the harness's loop for a factory, and its side of a user's own loop."""

from __future__ import annotations

import copy
import itertools
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from repro_loader.history.events import Built, EmptyPass, ResumeAware
from repro_loader.launch.driving.consumer import Consumer
from repro_loader.launch.driving.keys import sampler_ids
from repro_loader.launch.driving.listing import MOST_LENGTHS, Unlistable, list_epoch, note_requests
from repro_loader.launch.driving.segments import Segment
from repro_loader.launch.targets.adapters import build
from repro_loader.launch.targets.pipeline import Pipeline
from repro_loader.recording import hooks, torch_private
from repro_loader.recording.context import emit, emit_once, here
from repro_loader.recording.definitions import note_definition
from repro_loader.recording.loading import loaders
from repro_loader.recording.randomness.generators import watch
from repro_loader.settings.env import Env
from repro_loader.settings.perturbations import Habit, Position, ReadTwice, WithholdEpoch

_PATIENCE = 5  # seconds, for the other ranks to say whether they have a loader


class _SegmentEnds(BaseException):
    """Leaves the user's loop from inside `env.epochs()`."""


def _marker(rank: int, has_loader: bool) -> str:
    return f"rank-{rank}-{'has' if has_loader else 'lacks'}-a-loader"


class Driver:
    """Runs one segment in one rank. `phase` says what the user's code is doing, for the report of a crash."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self.consumer = Consumer(None)
        self.phase = "import"
        self._ended_a_loader = self._has_loader = self._has_told = False

    def build_and_run(self, target: Any, env: Env) -> None:
        self.phase = "build"
        note_definition("target", target)
        self.run(build(target, env, dict(here.scenario.params)))

    def run(self, pipeline: Pipeline) -> None:
        emit(
            Built(
                pipeline.kind,
                pipeline.adapted,
                bool(pipeline.with_set_epoch()),
                pipeline.state_author(),
                pipeline.is_iterator,
                pipeline.is_endless,
            )
        )
        if pipeline.kind == "loop":
            self._follow_loop(pipeline.batches)
            return
        note_definition("sampler" if pipeline.kind == "sampler" else "stream", pipeline.batches, "__iter__")
        for part in pipeline.stateful():
            note_definition("state", part, "state_dict")
        self.consumer.expect(pipeline)
        here.plain_loader = pipeline.is_plain_loader
        loaders.driven = weakref.ref(pipeline.batches) if isinstance(pipeline.batches, DataLoader) else None
        watch.discover({"pipeline": pipeline.batches})
        hooks.call(lambda probe: probe.pipeline_built(pipeline.outermost))
        for epoch in range(self._segment.start.epoch, here.scenario.epochs):
            if not self._run_epoch(pipeline, epoch):
                break

    # The harness's loop

    def _run_epoch(self, pipeline: Pipeline, epoch: int) -> bool:
        """Return whether there is any point in another epoch."""
        segment, consumer = self._segment, self.consumer
        resumed = segment.saved_at is not None and epoch == segment.start.epoch
        self.phase = "iterate"
        if here.scenario.get(Habit) == Habit("stray-next") and epoch == 0 and not pipeline.is_iterator:
            next(iter(pipeline.batches), None)
        consumer.prepare_epoch(epoch)
        if not (resumed and here.scenario.has(WithholdEpoch)):
            self._set_epoch(pipeline)
        if resumed:
            self._restore(pipeline)
        declared = loaders.declared_length(pipeline.batches)
        consumer.begin_epoch(declared, segment.start.batch if resumed else 0)
        iterator, items = self._run_pass(pipeline)
        if resumed and segment.start != segment.saved_at and not consumer.count:
            # That pass was the end of the saved epoch.
            emit(EmptyPass())
            self._set_epoch(pipeline)
            iterator, items = self._run_pass(pipeline)
        if segment.stop_at and segment.stop_at.epoch == epoch:
            self.phase = "save"
            segment.save(here.folder, here.rank, pipeline.stateful(), self._samples_in(pipeline, iterator, items))
            return False
        is_finite = declared is not None and declared > consumer.count
        if here.scenario.extent.sweep and consumer.truncated and is_finite:
            self._list_the_rest(pipeline, iterator, items, MOST_LENGTHS * (declared or 0))
        del iterator
        consumer.end_epoch()
        # An endless stream has no second epoch, and a wrapper that was cut short may have left threads running.
        can_restart = (is_finite or here.scenario.has(ReadTwice)) and pipeline.kind != "iterable"
        can_restart = can_restart and not here.scenario.is_only_compared  # comparisons end with a truncated epoch
        return not consumer.truncated or can_restart or (here.scenario.get(Habit), epoch) == (Habit("break"), 0)

    def _set_epoch(self, pipeline: Pipeline) -> None:
        for part in pipeline.with_set_epoch():
            part.set_epoch(here.epoch)

    def _restore(self, pipeline: Pipeline) -> None:
        self.phase = "restore"
        self._segment.restore(here.folder, here.rank, pipeline.stateful())
        self.phase = "iterate"
        if self._segment.start != self._segment.saved_at:
            # The state is the last epoch's, and a new one begins as any other.
            self._set_epoch(pipeline)

    def _run_pass(self, pipeline: Pipeline) -> tuple[Iterator[Any], list[Any]]:
        """Return the iterator, and for a sampler the items that were taken from it."""
        iterator, items = iter(pipeline.batches), []
        while self._segment.stop_at != (here.epoch, self.consumer.count):
            try:
                batch = next(iterator)
            except StopIteration:
                self.consumer.truncated = torch_private.was_cut_short(iterator)
                break
            items.append(copy.copy(batch) if self.consumer.of_sampler else None)
            if self.consumer.full:
                self.consumer.truncated = True
                break
            self.consumer.take(batch)
        return iterator, items

    def _samples_in(self, pipeline: Pipeline, iterator: Any, items: list[Any]) -> int:
        if self.consumer.of_sampler:
            return sum(len(sampler_ids(item)) for item in items)
        if getattr(pipeline.batches, "batch_sampler", None) is None:
            return len(items)
        requested = list(itertools.islice(torch_private.requested_indices(iterator), len(items)))
        return sum(map(len, requested)) if requested else len(items) * (getattr(pipeline.batches, "batch_size", 1) or 1)

    def _list_the_rest(self, pipeline: Pipeline, iterator: Any, items: list[Any], most_steps: int) -> None:
        """List all the indices of a long epoch without loading them, where a sampler gives them."""
        if self.consumer.of_sampler:
            with suppress(Unlistable):
                emit(list_epoch(here.epoch, itertools.chain(items, iterator), most_steps, None))
        elif here.plain_loader:
            note_requests(here.epoch, iterator, pipeline.batches.dataset, most_steps)

    # The user's loop

    def epochs(self) -> Iterator[int]:
        for epoch in range(self._segment.start.epoch, here.scenario.epochs):
            self._begin_own_epoch(epoch)
            yield epoch
            self.consumer.end_epoch()
            if self._segment.stop_at and self._segment.stop_at.epoch == epoch:
                raise _SegmentEnds
            if self.consumer.truncated and not self._ended_a_loader:
                return

    def resume_at(self) -> Position | None:
        emit_once(ResumeAware())
        return self._segment.start if self._segment.saved_at else None

    def loader_begins(self) -> None:
        self._has_loader = True
        self._begin_unless_begun()

    def _begin_unless_begun(self) -> None:
        if not here.iterating:  # The loop does not use `env.epochs()`.
            self._begin_own_epoch(self._segment.start.epoch)

    def wants_loader_to_end(self) -> bool:
        # Once only: a loop that starts its loader again and again would otherwise spin for ever.
        if self.consumer.full and not self.consumer.truncated and self._every_rank_has_a_loader():
            self.consumer.truncated = self._ended_a_loader = True
            return True
        return False

    def _tell_the_other_ranks(self) -> None:
        if here.scenario.ranks > 1 and not self._has_told:
            self._has_told = True
            (here.meeting / _marker(here.rank, self._has_loader)).touch()

    def _every_rank_has_a_loader(self) -> bool:
        """A rank that is sent its batches would go on waiting for those of a loader that we had ended."""
        others = [rank for rank in range(here.scenario.ranks) if rank != here.rank]
        deadline = time.monotonic() + _PATIENCE
        while not all((here.meeting / _marker(rank, True)).exists() for rank in others):
            if time.monotonic() > deadline or any((here.meeting / _marker(rank, False)).exists() for rank in others):
                return False
            time.sleep(0.001)
        return True

    def _begin_own_epoch(self, epoch: int) -> None:
        self.phase = "iterate"
        self.consumer.prepare_epoch(epoch)
        self.consumer.begin_epoch(consumed=self._segment.start.batch if epoch == self._segment.start.epoch else 0)

    def _follow_loop(self, loop: Any) -> None:
        here.own_loop, loaders.own_loop = True, self
        try:
            for batch in loop:
                self._begin_unless_begun()
                self._tell_the_other_ranks()
                if self.consumer.full:
                    self.consumer.truncated = True
                    break
                self.consumer.take(batch)
                if self._segment.stop_at == (here.epoch, self.consumer.count):
                    return
        except _SegmentEnds:
            return
        except Exception:
            if not self.consumer.truncated:  # otherwise the loop tripped over the early end that we gave it
                raise
        finally:
            loaders.own_loop = None
        self.consumer.end_epoch()
