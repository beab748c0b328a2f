"""Watch a script's training steps: which loaders feed them, and the model's inputs where no loader does."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.optim.optimizer import register_optimizer_step_post_hook

from repro_loader.history.events import (
    EVALUATED_INPUTS,
    MODEL_INPUTS,
    OptimizerStep,
    PassCut,
    PassOf,
    Seeds,
    Step,
    ToleratesUnevenRanks,
)
from repro_loader.launch.driving.consumer import Consumer
from repro_loader.launch.driving.segments import Segment
from repro_loader.launch.scripts.ending import wait_to_be_killed
from repro_loader.launch.scripts.naming import Place
from repro_loader.launch.scripts.replays import Cycles, Replays
from repro_loader.launch.scripts.watching import WatchedPass, Watcher, new_pass_id
from repro_loader.patching import Patches, before
from repro_loader.recording import torch_private
from repro_loader.recording.callsite import origin
from repro_loader.recording.context import emit, emit_once, heartbeat, here, in_pass
from repro_loader.recording.files.changes import file_changes
from repro_loader.recording.loading.fetches import is_fetching
from repro_loader.recording.models.parallelism import Parallelism
from repro_loader.recording.randomness.generators import watch
from repro_loader.settings.perturbations import Scout, WatchCheckpoints

_SCOUTED_STEPS = 256  # of a script with no loader, unless it is on its way to another file
_EVALUATED_BATCHES = 256
_STEPS_AFTER_A_RESTART = 64
_RESTART_SECONDS = 30  # that the unbroken run waits for checkpoints


class _Inputs:
    """What the model is given where no loader feeds it. That is one pass, with no end."""

    def __init__(self, stream: str, key: Any) -> None:
        self.id, self._stream, self.consumer = new_pass_id(), stream, Consumer(key)
        self.consumer.keeps_batches = False

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any], purpose: str) -> None:
        given, skimming = [*args, kwargs] if kwargs else list(args), here.skimming
        with in_pass(self.id):
            if not self.consumer.in_epoch:
                site = next(iter(Place.of_caller(assigns=False).stack), "")
                self.consumer.prepare_epoch(0)
                self.consumer.begin_epoch()
                emit(PassOf(self._stream, self._stream, purpose, site, site))
                emit(Seeds(watch.seeds()))
            here.epoch = 0
            self.consumer.take(given[0] if len(given) == 1 else given)
        if self._stream == EVALUATED_INPUTS:  # It comes between the steps of training, which keeps its own place.
            here.skimming = skimming

    def end(self) -> None:
        self.consumer.truncated = True
        with in_pass(self.id):
            self.consumer.end_epoch()


class Training:
    def __init__(self, watcher: Watcher, segment: Segment, leave: Callable[[], None]) -> None:
        self._watcher, self._segment, self._leave = watcher, segment, leave
        self._feeding: list[WatchedPass] = []  # those that have delivered since the step before
        self._has_stepped = self._has_a_model = False
        self._thread = threading.local()
        self._model: Any = None
        self._trained_on = _Inputs(MODEL_INPUTS, watcher.key)
        self._evaluated_on = _Inputs(EVALUATED_INPUTS, watcher.key)
        self._steps_with_evaluation: set[int] = set()
        self._delivered: dict[str, int] = {}  # by loader
        self._deadline = 0.0
        self._steps: Counter[bool] = Counter()  # by whether they computed gradients
        self._parallelism = Parallelism()
        self._replays: Replays | None = None
        self._cycles = Cycles()

    def switch_on(self, patches: Patches) -> None:
        self._watcher.before_batch, self._watcher.after_batch = self._before_batch, self._after_batch
        patches.wrap(*torch_private.MODULE_CALL, self._call_module)
        patches.wrap(*torch_private.BACKWARD_PASS, before(lambda *args, **kwargs: self._note_backward()))
        self._parallelism.switch_on(patches)
        patches.enter_context(register_optimizer_step_post_hook(lambda *arguments: emit(OptimizerStep())))
        patches.wrap(Join, "__enter__", _tolerate_uneven_ranks)

    def end(self) -> None:
        self._trained_on.end()
        self._evaluated_on.end()

    # Loaders

    def _before_batch(self, each: WatchedPass) -> None:
        if here.scenario.has(WatchCheckpoints) and each.stream and each.stream.trains:
            self._stop_if_due(self._delivered.get(each.loader, 0))

    def _after_batch(self, each: WatchedPass) -> None:
        earlier = [] if self._has_stepped else self._feeding
        earlier = [
            other for other in earlier if not (other.is_over or other.is_abandoned or other.has_given_its_length)
        ]
        self._feeding, self._has_stepped = list(dict.fromkeys([*earlier, each])), False
        self._cycles.note_batch(each)
        if each.stream:  # The first batch of a pass is counted with its second, since it may be a peek.
            self._delivered[each.loader] = self._delivered.get(each.loader, 0) + 1 + (each.given == 2)
        if here.scenario.has(WatchCheckpoints) and not self._has_a_model:
            sys.setprofile(self._note_any_work)

    def _fed_by(self) -> list[WatchedPass]:
        """A loop that reads ahead still trains on a pass that is over. An evaluation that is over is not meant."""
        return [each for each in self._feeding if not (each.is_over and each.is_evaluation)]

    def _note_backward(self) -> None:
        if here.in_rank and not is_fetching():
            self._parallelism.backward_begins()
            self._note_step(backward=True)
            if not self._watcher.has_cut:  # Only a pass that ended by itself is replayed in the user's run.
                self._cycles.note_step()

    def _note_any_work(self, frame: Any, event: str, argument: Any) -> None:
        """With no model, any call tells a batch that is worked on from one that a restarted script skips."""
        is_call = event == "call" or (event == "c_call" and argument not in (next, len))
        if origin(frame.f_code.co_filename) == "harness":
            if frame.f_code.co_name == "__next__" and event == "call":
                sys.setprofile(None)
        elif is_call:
            sys.setprofile(None)
            self._note_step(backward=False)

    def _note_step(self, *, backward: bool) -> None:
        self._has_stepped = True
        passes = self._fed_by()
        for each in passes:
            each.trains |= backward
            if each.stream:
                each.stream.trains = True
        for number in [each.id for each in passes] or [self._trained_on.id]:
            with in_pass(number):
                emit(Step(backward))
        self._steps[backward] += 1
        # Before a model is called, skipping the batches of the earlier start can look like work.
        skipped = 0 if backward else self._segment.start.batch * here.scenario.ranks
        if self._segment.number and self._steps[backward] > _STEPS_AFTER_A_RESTART + skipped:
            self._leave()

    def _stop_if_due(self, delivered: int) -> None:
        self._deadline = self._deadline or time.monotonic() + _RESTART_SECONDS
        if self._segment.stop_at and delivered >= self._segment.stop_at.batch:
            self._leave()
            wait_to_be_killed()  # It must write no further checkpoint.
        if not self._segment.stop_at and time.monotonic() > self._deadline:
            self._leave()

    # The model

    def _call_module(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        heartbeat()
        if getattr(self._thread, "is_inside", False) or not here.in_rank or is_fetching():
            return original(module, *args, **kwargs)
        self._thread.is_inside = self._has_a_model = True
        is_fed = bool(self._feeding) and not self._has_stepped
        if not (is_training := module.training and torch.is_grad_enabled()):
            is_fed = is_fed or any(not each.trains for each in self._watcher.passes_under_way())
            self._feeding = [each for each in self._feeding if not each.is_evaluation]
        if is_training and self._is_the_model(module):
            self._parallelism.model_is_called(module)
            self._watch_for_replays([args, kwargs])
        is_watched = is_training and not self._fed_by() and self._is_the_model(module)
        try:
            if is_watched and not self._watcher.is_through:
                self._take_training_inputs(args, kwargs)
            elif not is_training and not is_fed and (purpose := self._purpose_of_evaluating(module)):
                self._take_evaluated_inputs(args, kwargs, purpose)
            return original(module, *args, **kwargs)
        finally:
            self._thread.is_inside = False
            if is_watched:
                watch.look(fetching=False)  # Dropout's draws choose no data.

    def _watch_for_replays(self, inputs: Any) -> None:
        if (passes := self._fed_by()) and not (self._replays and self._replays.source in passes):
            self._replays = Replays(passes[0], self._leave)
        if self._replays and not self._watcher.is_through and all(each.is_over for each in passes[1:]):
            self._replays.note_call(inputs)

    def _is_the_model(self, module: Any) -> bool:
        """It is the first module that is trained, or a wrapper that the script puts around that one later."""
        if self._model is None and not any(parameter.requires_grad for parameter in module.parameters()):
            return False
        if self._model is None or (module is not self._model and self._model in module.modules()):
            self._model = module
        return module is self._model

    def _take_training_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        consumer = self._trained_on.consumer
        if here.scenario.has(WatchCheckpoints):
            self._stop_if_due(consumer.count)
        is_following_files = file_changes.wants_more(consumer.count)
        if consumer.full or (here.scenario.has(Scout) and consumer.count >= _SCOUTED_STEPS and not is_following_files):
            self._leave()
        else:
            self._trained_on.take(args, kwargs, "train")

    def _take_evaluated_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], purpose: str) -> None:
        inputs = self._evaluated_on
        inputs.take(args, kwargs, purpose)
        self._steps_with_evaluation.add(self._steps.total())
        if inputs.consumer.count == _EVALUATED_BATCHES and len(self._steps_with_evaluation) == 1:
            with in_pass(inputs.id):  # Not even the first evaluation has been seen to end.
                emit(PassCut(_EVALUATED_BATCHES))

    def _purpose_of_evaluating(self, module: Any) -> str:
        """Only the script's own words tell a validation from a teacher's pass or from generating samples."""
        has_room = self._evaluated_on.consumer.count < _EVALUATED_BATCHES and not self._watcher.is_through
        if not has_room or here.scenario.is_experiment or not self._is_the_model(module):
            return ""
        place = Place.of_caller(assigns=False)
        purpose = place.variable_says or place.function_says
        return purpose if purpose in ("validation", "test") else ""


def _tolerate_uneven_ranks(original: Any, join: Any) -> Any:
    emit_once(ToleratesUnevenRanks())
    return original(join)
