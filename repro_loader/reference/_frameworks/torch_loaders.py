"""torch's ``DataLoader`` and torchdata's ``StatefulDataLoader``, which have no public account of a pass."""

from __future__ import annotations

from typing import Any

from .lookup import running
from .reader import Reader

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")


def running_iterator() -> Any:
    """Return the loader's iterator that is at work. It stands for one pass, unless its workers are persistent."""
    return running(_LOADERS, having="_dataset")


def running_fetcher() -> Any:
    """Return what is reading the dataset. A worker makes a new one for each pass."""
    return running(("torch.utils.data._utils.fetch",), having="fetch")


def running_reader() -> Reader:
    if (iterator := running_iterator()) is None:
        return Reader()
    reader = Reader(iterator._dataset, iterator._index_sampler, iterator)
    loader = running(_LOADERS, having="dataset")
    if loader is not None and loader.dataset is reader.dataset:
        reader.loader, reader.restored = loader, getattr(loader, "next_iter_state", None) or {}
    return reader


def kept_iterator(loader: Any) -> Any:
    """Return the iterator that a loader keeps for its persistent workers or its state."""
    return loader._iterator


def progress(iterator: Any) -> tuple[int, int]:
    """Return what tells a pass of ``iterator`` from its next, and the batches that it has delivered."""
    return id(getattr(iterator, "_sampler_iter", None)), getattr(iterator, "_num_yielded", 0)


def has_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_num_workers", 0))


def has_undelivered_batches(iterator: Any) -> bool:
    return bool(getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0))


def awaits_first_batch(iterator: Any) -> bool:
    return has_undelivered_batches(iterator) and not iterator._num_yielded


def is_open(iterator: Any, batches: float) -> bool:
    """Tell whether a pass of so many batches is under way. An iterator that its loader keeps outlives its pass."""
    is_kept = hasattr(iterator, "state_dict") or getattr(iterator, "_persistent_workers", False)
    return iterator is not None and not (is_kept and iterator._num_yielded >= batches)


def batches_saved(state: dict[str, Any]) -> int:
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state.get("_num_yielded", 0))


def lacks_stream_state(state: dict[str, Any]) -> bool:
    """Tell whether a loader without workers saved only a count of batches, which it must then skip by itself."""
    return "fetcher_state" in state and (state["fetcher_state"] or {}).get("dataset_iter_state") is None
