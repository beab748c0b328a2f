"""What torch and the frameworks know of a pass. No framework is imported, and none is changed."""

from torch.utils.data import get_worker_info

from . import accelerate, lightning, torch_loaders, transformers
from .torch_loaders import Reader

__all__ = ["Reader", "accelerate", "find_reader", "torch_loaders"]


def find_reader(reader: Reader | None = None) -> Reader:
    """Describe the pass that is beginning: add what the frameworks know to ``reader``, or to the loader at work."""
    reader = reader or torch_loaders.running_reader()
    # A forked worker inherits the frameworks as they were when it started, which soon goes stale.
    if get_worker_info() is not None:
        return reader
    if (prepared := accelerate.loader_of(reader)) is not None:
        accelerate.describe(reader, prepared)
        transformers.describe(reader, prepared)
    else:
        lightning.describe(reader)
    return reader
