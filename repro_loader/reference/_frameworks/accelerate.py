"""accelerate, and the Hugging Face ``Trainer``, which reads through it.

A prepared loader counts the passes that were read to their end, and gives that count to ``set_epoch`` of some of its
parts before each pass. The count is in no checkpoint. The ``Trainer`` overwrites it with its epoch.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

from torch.utils.data import IterableDataset

from .._arguments import length_if_any
from . import torch_loaders
from .lookup import running
from .loop import Loop

_LOADERS = ("accelerate.data_loader",)
_TRAINER = ("transformers.trainer",)


def starting_loader() -> Any:
    """Return the prepared loader that is passing its count on, as it does when a pass begins."""
    loader = running(_LOADERS, "set_epoch", having="base_dataloader")
    return loader if loader is not None and running(_LOADERS, "__iter__") is not None else None


def is_passing_its_count() -> bool:
    return starting_loader() is not None or (running(_LOADERS, "set_epoch") is not None and _trainer() is not None)


def is_relaying_set_epoch() -> bool:
    return running(_LOADERS, "set_epoch") is not None


def is_rebuilding(loader: object) -> bool:
    return running(_LOADERS, "prepare_data_loader", "dataloader") is loader


def is_prepared(loader: object) -> bool:
    return type(loader).__module__ in _LOADERS


def open_passes() -> int:
    """Count the passes that prepared loaders have begun and not read to the end."""
    references = _shared("GradientState").get("_dataloader_references_ref", ())
    return sum(each is not None and each() is not None for each in references)


def find() -> Loop | None:
    loader = running(_LOADERS, having="base_dataloader")
    return None if loader is None else AccelerateLoop(loader)


def unprepared() -> Loop:
    """Describe a loop whose loader has not been through ``accelerator.prepare``."""
    loop = Loop()
    loop.would_split_samplers = loop.would_split_streams = _shared("PartialState").get("num_processes", 1) > 1
    return loop


class AccelerateLoop(Loop):
    edits_loader_state = True

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        if (trainer := _trainer()) is not None:
            self.counts_epochs = True
            is_evaluating = running(_TRAINER, "evaluation_loop") is not None
            self.is_training = self.keeps_first_length = bool(trainer.is_in_train and not is_evaluating)
        self._dispatches = hasattr(type(loader), "_fetch_batches") and _shared("PartialState")["num_processes"] > 1
        batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        # skip_first_batches puts a wrapper of its own around the one that deals.
        dealers = (loader.dataset, batches, getattr(batches, "batch_sampler", None))
        self.splits_batches = self._dispatches or any(
            type(dealer).__module__ in _LOADERS and getattr(dealer, "num_processes", 1) > 1 for dealer in dealers
        )

    def count(self) -> int:
        loader = self._loader
        if not getattr(loader, "iteration", 0) and not getattr(loader, "_is_accelerate_prepared", False):
            # In accelerate 1.10, skip_first_batches makes a loader that has lost the count.
            originals = (each for owner in _accelerators() for each in owner._dataloaders)
            loader = next((each for each in originals if getattr(each, "dataset", None) is loader.dataset), loader)
        return int(getattr(loader, "iteration", 0))

    def restarts(self, dataset: object) -> int | None:
        return 0 if self.counts_epochs else None

    def require_resumable(self, dataset: object, restored: dict[str, Any] | None) -> None:
        is_unfinished = restored is not None and not torch_loaders.pass_was_over(restored)
        if is_unfinished and self._dispatches and self._loader.num_workers and isinstance(dataset, IterableDataset):
            raise RuntimeError(
                "accelerate's state of a dispatched stream counts batches that its workers had only read ahead, so "
                "this resume would skip some. Resume with skip_first_batches, or use num_workers=0"
            )

    def require_true_count(self) -> None:
        """``load_state`` leaves no mark but the step counts of the optimizers and schedules."""
        if self.counts_epochs or self.count() or open_passes() > 1:
            return
        for owner in _accelerators():
            loaders = owner._dataloaders
            is_ours = any(getattr(each, "dataset", None) is self._loader.dataset for each in loaders)
            if not is_ours or any(getattr(each, "iteration", 0) for each in loaders):
                continue
            lengths = [length_if_any(each) or sys.maxsize for each in loaders]
            if _steps_taken(owner) >= max(max(lengths) // owner.gradient_accumulation_steps, 1):
                raise RuntimeError(
                    "training has resumed after its first epoch, but accelerate saves no epoch and is at 0, so "
                    "earlier orders and draws would repeat. Call set_epoch on the prepared loader before every epoch"
                )


def _trainer() -> Any:
    return running(_TRAINER, having="is_in_train")


def _shared(state: str) -> dict[str, Any]:
    return getattr(getattr(sys.modules.get("accelerate.state"), state, None), "_shared_state", {})


def _accelerators() -> list[Any]:
    """A prepared loader does not know its ``Accelerator``, but every object refers to its class."""
    kind = sys.modules["accelerate"].Accelerator
    kinds = (kind, *kind.__subclasses__())
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and hasattr(each, "_dataloaders")]


def _steps_taken(accelerator: Any) -> int:
    """Return a lower bound. Some optimizers count their steps, and a schedule moves once for each process."""
    counts = [state.get("step", 0) for optimizer in accelerator._optimizers for state in optimizer.state.values()]
    schedules = [getattr(each.scheduler, "last_epoch", 0) for each in accelerator._schedulers]
    return int(max([0, *counts, *(steps // accelerator.num_processes for steps in schedules)]))
