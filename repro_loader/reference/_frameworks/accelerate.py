"""accelerate, through its public state.

A prepared loader counts the passes that were read to their end. As one begins, it enters itself in ``GradientState``
and gives that count to ``set_epoch`` of its sampler or dataset. The count is in no checkpoint.
"""

import inspect
import sys
from typing import Any

from torch.utils.data import IterableDataset

from .._parts import parts_of
from .torch_loaders import Reader, dispatched, reader_of


def is_accelerates(part: object) -> bool:
    return type(part).__module__ == "accelerate.data_loader"


def has_other_processes() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized() and state.PartialState().num_processes > 1


def open_loaders() -> list[Any]:
    """Return the prepared loaders whose passes have begun and not been read to the end, the latest first."""
    state = sys.modules.get("accelerate.state")
    entered = [] if state is None else state.GradientState().dataloader_references
    return [loader for loader in reversed(entered) if loader is not None]


def loader_of(reader: Reader) -> Any:
    ours = (loader for loader in open_loaders() if loader.dataset is reader.dataset)
    return next((loader for loader in ours if reader_of(loader).indices is reader.indices), None)


def loader_that_counts(number: int, dataset: object) -> Any:
    """Return the prepared loader whose own count a call of ``dataset.set_epoch(number)`` may be."""
    for loader in open_loaders()[:1]:
        if getattr(loader, "iteration", None) == number and any(part is dataset for part in parts_of(loader.dataset)):
            return loader
    return None


def describe(reader: Reader, loader: Any) -> None:
    own_parts = [part for part in (loader, loader.dataset, *reader.samplers) if is_accelerates(part)]
    dispatches = type(loader).__name__ == "DataLoaderDispatcher" and has_other_processes()
    if dispatches and reader.iterator is not None:
        dispatched.add(reader.iterator)
    reader.count = getattr(loader, "iteration", 0)
    reader.has_framework = reader.edits_state = True
    reader.batches_per_step = loader.gradient_state.num_steps
    reader.skipped = sum(getattr(part, "skip_batches", 0) for part in own_parts)
    reader.splits = dispatches or any(getattr(part, "num_processes", 1) > 1 for part in own_parts)
    # In accelerate 1.10, skip_first_batches makes a loader that starts its count again.
    reader.has_lost_count = bool(reader.skipped) and "iteration" not in inspect.signature(type(loader)).parameters
    is_mid_stream = (
        reader.restored and not reader.restores_finished_pass and isinstance(reader.dataset, IterableDataset)
    )
    if is_mid_stream and dispatches and loader.num_workers:
        reader.refusal = (
            "accelerate's state of a dispatched stream counts batches that its workers had only read ahead, so "
            "this resume would skip some. Resume with skip_first_batches, or use num_workers=0"
        )
