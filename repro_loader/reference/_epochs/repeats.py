"""Refusing to train on the first epoch again, through torch's hook for optimizer steps.

To a piece that is told no epoch, a resume looks like a new run, and so does being built anew. It cannot tell training
from validation either. But the optimizer that steps while the pass is open knows all three.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._arguments import length_if_any
from .._frameworks import Reader, torch_loaders


@dataclass
class Doubt:
    """A pass that is taken for epoch 0, though neither the program nor a trainer has said so."""

    iterator: Callable[[], object]
    # The piece's name and seed, and the dataset's length.
    identity: tuple[str, int, int | None]
    steps_in_epoch: float
    is_repeat: bool


# They are keyed by the piece's clock, and the next optimizer step settles them.
doubts: weakref.WeakKeyDictionary[Any, Doubt] = weakref.WeakKeyDictionary()
# For each optimizer that has stepped in this process, the pieces whose first epoch it has trained on.
_trained_on: weakref.WeakKeyDictionary[Any, dict[object, Doubt]] = weakref.WeakKeyDictionary()


def doubt(clock: Any, reader: Reader, *, is_repeat: bool = False) -> None:
    if reader.has_lost_count:
        raise _repeat(clock.name, "skip_first_batches loses the epoch in this version of accelerate")
    iterator = weakref.ref(reader if reader.iterator is None else reader.iterator)
    identity = clock.name, clock.seed, length_if_any(reader.dataset)
    # A stream's epoch may have any length.
    steps = max((length_if_any(reader.indices) or 1) / reader.batches_per_step, 1)
    doubts[clock] = Doubt(iterator, identity, steps, is_repeat)


def watch(clock: Any, iterator: object) -> None:
    """Name the iterator of a pass that began before that existed."""
    if clock in doubts and iterator is not None:
        doubts[clock].iterator = weakref.ref(iterator)


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling() or (not doubts and optimizer in _trained_on):
        return
    current = [each for each in doubts.values() if torch_loaders.is_open(each.iterator())]
    doubts.clear()
    for each in current:
        if cause := _cause_of_repeat(each, optimizer):
            raise _repeat(each.identity[0], cause)
    _trained_on.setdefault(optimizer, {}).update((each.identity, each) for each in current)


def _repeat(name: str, cause: str) -> RuntimeError:
    return RuntimeError(f"{name} would repeat its first epoch: {cause}. Call its set_epoch before every epoch")


def _cause_of_repeat(doubt: Doubt, optimizer: Any) -> str | None:
    if doubt.is_repeat:
        return "it was told epoch 0 once, and the loop has moved on"
    if optimizer in _trained_on:
        earlier = _trained_on[optimizer].get(doubt.identity)
        is_rebuilt = earlier is not None and not torch_loaders.is_open(earlier.iterator())
        return "it was built anew with the same seed" if is_rebuilt else None
    # Momentum without a count of steps shows a resume too, though not how far training had come.
    steps = [state.get("step", sys.maxsize) for state in optimizer.state.values() if isinstance(state, dict) and state]
    has_had_an_epoch = steps and steps[0] >= doubt.steps_in_epoch
    return "the optimizer was resumed, and nothing has named the epoch" if has_had_an_epoch else None


register_optimizer_step_pre_hook(_before_step)
