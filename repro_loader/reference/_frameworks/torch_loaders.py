"""torch's ``DataLoader`` and torchdata's ``StatefulDataLoader``. Their private names are used only here."""

from __future__ import annotations

from typing import Any

from .lookup import running

_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader",)
_LOADERS = ("torch.utils.data.dataloader", *_TORCHDATA)


def running_iterator() -> Any:
    """Return the loader's iterator that is at work. It stands for one pass, unless its workers are persistent."""
    found = running(_LOADERS)
    return found if hasattr(found, "_dataset") else None


def running_fetcher() -> Any:
    """Return what is reading the dataset. A worker makes a new one for each pass."""
    return running(("torch.utils.data._utils.fetch",))


def starting_loader(iterator: Any) -> Any:
    """Return the loader that is making ``iterator``, which keeps no reference to it."""
    loader = running(_LOADERS, "_get_iterator")
    return loader if loader is not None and iterator is not None and loader.dataset is iterator._dataset else None


def dataset_and_indices(iterator: Any) -> tuple[Any, Any]:
    return iterator._dataset, iterator._index_sampler


def has_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_num_workers", 0))


def persistent_iterator(loader: Any) -> Any:
    return loader._iterator if loader.persistent_workers else None


def has_undelivered_batches(iterator: Any) -> bool:
    return bool(getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0))


def has_delivered(iterator: Any) -> bool:
    return bool(iterator._num_yielded)


def is_saving() -> bool:
    """Tell whether a ``StatefulDataLoader`` is taking a snapshot, which it will match with a delivered batch."""
    return running(_TORCHDATA) is not None


def state_being_restored(loader: Any) -> dict[str, Any] | None:
    """A ``StatefulDataLoader`` restores its state as it starts a pass, and so after the loop's ``set_epoch``."""
    return getattr(loader, "next_iter_state", None)


def pass_was_over(state: dict[str, Any]) -> bool:
    return bool(state.get("_iterator_finished"))


def batches_delivered(state: dict[str, Any]) -> int:
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


def lacks_stream_state(state: dict[str, Any]) -> bool:
    """Tell whether a loader without workers saved only a count of batches, which it must then skip by itself."""
    return "_snapshot" not in state and (state.get("fetcher_state") or {}).get("dataset_iter_state") is None
