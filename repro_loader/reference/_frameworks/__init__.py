"""What the frameworks know of a pass and do not tell its pieces. No framework is imported."""

from __future__ import annotations

from torch.utils.data import get_worker_info

from . import accelerate, lightning, torch_loaders
from .lookup import running
from .loop import Loop


def running_loop() -> Loop:
    # A forked worker inherits the stack of the moment when it started, which soon goes stale.
    if get_worker_info() is not None:
        return Loop()
    return accelerate.find() or lightning.find() or accelerate.unprepared()


def is_passing_its_count() -> bool:
    """Tell whether a call of ``set_epoch`` is a framework's, which must not overrule the program's."""
    return get_worker_info() is None and (accelerate.is_passing_its_count() or lightning.is_passing_its_count())


def is_reading_ahead() -> bool:
    return running(("accelerate.data_loader", "repro_loader.reference._loaders.prefetcher")) is not None


def is_taking_a_snapshot() -> bool:
    """Tell whether a state is being taken by a loader that will match it with the batch that the loop gets."""
    return torch_loaders.is_saving() or running(("repro_loader.reference._checkpoints",)) is not None
