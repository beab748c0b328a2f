"""What torch and the frameworks know of a pass. No framework is imported, and none is changed."""

from typing import Any

from torch.utils.data import get_worker_info

from . import accelerate, lightning, torch_loaders, transformers
from .torch_loaders import Reader

__all__ = ["Reader", "accelerate", "find_reader", "torch_loaders"]


def find_reader(dataset: Any = None, indices: Any = None) -> Reader:
    """Describe the pass that is beginning: that of the given parts, or else that of the loader which is at work."""
    reader = torch_loaders.running_reader() if dataset is None else Reader(dataset, indices)
    # A forked worker inherits the frameworks as they were when it started, which soon goes stale.
    if get_worker_info() is not None:
        return reader
    if (prepared := accelerate.loader_of(reader)) is not None:
        accelerate.describe(reader, prepared)
        transformers.describe(reader, prepared)
    else:
        lightning.describe(reader)
    return reader
