"""Refusing to train on the first epoch again, through torch's hook for optimizer steps.

To a piece that is told no epoch, a resume looks like a new run, and so does being built anew. It cannot tell training
from validation either. But the optimizer that steps while the pass is open knows all three.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._arguments import length_if_any
from .._frameworks import torch_loaders
from .._frameworks.reader import Reader

_CURE = "Call its set_epoch before every epoch"
_watching: weakref.WeakKeyDictionary[RepeatGuard, weakref.ref[Any]] = weakref.WeakKeyDictionary()
# For each optimizer that has stepped in this process, the pieces whose first epoch it has trained on.
_trained_on: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


class RepeatGuard:
    def __init__(self, name: str, seed: object) -> None:
        self.name, self._seed = name, seed
        self.clear()
        _hook_optimizers()

    def clear(self) -> None:
        self._is_in_doubt = False

    def doubt(self, reader: Reader, *, is_repeat: bool = False) -> None:
        """Note that a pass is taken for epoch 0, though neither the program nor a trainer has said so."""
        if reader.has_lost_count:
            raise RuntimeError(f"this accelerate's skip_first_batches has lost the epoch of {self.name}. {_CURE}")
        self._is_in_doubt, self._is_repeat = True, is_repeat
        self._batches = length_if_any(reader.indices) or math.inf
        self._steps_in_epoch = max(self._batches / reader.batches_per_step, 1)
        self._identity = self.name, self._seed, length_if_any(reader.dataset)

    def watch(self, iterator: object) -> None:
        """Let the next optimizer step settle a doubt, if ``iterator`` is still being read then."""
        if self._is_in_doubt and iterator is not None:
            _watching[self] = weakref.ref(iterator)

    def _is_open(self, iterator: object) -> bool:
        has_ended = (
            torch_loaders.outlives_its_pass(iterator) and torch_loaders.batches_delivered(iterator) >= self._batches
        )
        return self._is_in_doubt and iterator is not None and not has_ended

    def _require_first_time(self, optimizer: Any) -> None:
        states = (each for each in optimizer.state.values() if isinstance(each, dict) and each)
        # Momentum without a count of steps shows a resume too, though not how far training had come.
        loaded = [] if optimizer in _trained_on else [each.get("step", sys.maxsize) for each in states]
        if self._is_repeat:
            cause = "it was told epoch 0 once, and the loop has moved on"
        elif self._identity in _trained_on.get(optimizer, ()):
            cause = "it was built anew with the same seed"
        elif any(steps >= self._steps_in_epoch for steps in loaded):
            cause = "the optimizer was resumed, and nothing has named the epoch"
        else:
            return
        raise RuntimeError(f"{self.name} would repeat the order and draws of the first epoch: {cause}. {_CURE}")


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling() or (not _watching and optimizer in _trained_on):
        return
    guards = [guard for guard, iterator in _watching.items() if guard._is_open(iterator())]
    _watching.clear()
    for guard in guards:
        guard._require_first_time(optimizer)
    _trained_on.setdefault(optimizer, set()).update(guard._identity for guard in guards)
