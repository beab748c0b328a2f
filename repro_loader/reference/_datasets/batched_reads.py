"""Whether a wrapper may hand a whole batch of indices to the dataset inside it."""

from __future__ import annotations

from torch.utils.data import StackDataset, Subset


def has_batched_reads(dataset: object) -> bool:
    """Tell whether ``__getitems__`` is there and can save anything. torch's containers always have it."""
    if type(dataset) is Subset:
        return has_batched_reads(dataset.dataset)
    if type(dataset) is StackDataset:
        members = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return any(map(has_batched_reads, members))
    return callable(getattr(dataset, "__getitems__", None))


def may_pass_batches(wrapper: object, base: type, dataset: object) -> bool:
    # A subclass's own __getitem__ must not be bypassed.
    keeps_getitem = type(wrapper).__getitem__ is base.__getitem__  # type: ignore[index]
    return keeps_getitem and has_batched_reads(dataset)
