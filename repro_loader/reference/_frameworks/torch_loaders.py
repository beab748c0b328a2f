"""What is known of a pass. torch and torchdata give no public account of one, so their private names are read here."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._parts import parts_of
from .lookup import running

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")

# accelerate starts these iterators on every rank, and reads them on the first alone.
dispatched: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(eq=False)
class Reader:
    """The loader and the loop of one pass. The defaults describe a hand-written loop."""

    # The outermost dataset, and the sampler or batch sampler. Both are None where no loader is at work.
    dataset: Any = None
    indices: Any = None
    iterator: Any = None
    # These two are known only while a loader starts. A StatefulDataLoader restores its state at that time.
    loader: Any = None
    restored: dict[str, Any] = field(default_factory=dict)
    # The framework's number for this pass. All but Fabric keep one, and give it to the sampler that they can see.
    count: int | None = None
    has_framework: bool = False
    has_lost_count: bool = False
    # How often the loader has been started again in this epoch. It is None unless the count is of true epochs, which
    # a resume restores. A count of passes may stand still, and is in no checkpoint.
    restarts: int | None = None
    # Whether a trainer trains on this pass. It ends every epoch at the length that the loader had at first.
    trains: bool = False
    batches_per_step: int = 1
    # In a resumed epoch, the batches that the framework leaves out, and the most samples that it will still take.
    skipped: int = 0
    room: int | None = None
    # Whether the framework deals the batches out to several ranks, or leaves that to the sampler.
    splits: bool = False
    needs_split: bool = False
    # Whether it edits a StatefulDataLoader's state, so that a stream must be resumed by the count of batches.
    edits_state: bool = False
    # Why the framework's resume of this loader would lose or repeat batches.
    refusal: str | None = None

    @cached_property
    def samplers(self) -> list[Any]:
        return list(parts_of(self.indices))

    @property
    def can_be_saved(self) -> bool:
        return hasattr(self.iterator, "state_dict")

    @property
    def restores_finished_pass(self) -> bool:
        """Tell whether the loader will throw this pass away and start another."""
        return bool(self.restored.get("_iterator_finished"))

    def loops_number(self) -> int | None:
        """Return the framework's count or else the epoch of a sampler that keeps one, as torch's does."""
        samplers = (part for part in self.samplers if hasattr(part, "set_epoch") and not hasattr(part, "__getitem__"))
        numbers = (self.count, *(getattr(part, "epoch", None) for part in samplers))
        return next((number for number in numbers if isinstance(number, int)), None)

    def require_sound_resume(self) -> None:
        if self.refusal is not None:
            raise RuntimeError(self.refusal)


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


def reader_of(loader: Any) -> Reader:
    """Describe a loader that is about to begin a pass. It has an iterator if it keeps one from pass to pass."""
    return Reader(loader.dataset, loader._index_sampler, loader._iterator)


def progress(iterator: Any) -> tuple[int, int]:
    """Return what tells a pass of ``iterator`` from its next, and the batches that it has delivered."""
    return id(getattr(iterator, "_sampler_iter", None)), getattr(iterator, "_num_yielded", 0)


def has_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_num_workers", 0))


def has_undelivered_batches(iterator: Any) -> bool:
    return bool(getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0))


def require_in_time(call: str, name: str, iterator: Any) -> None:
    """Raise for a call that is meant for a pass which workers have just begun. Later on, it is meant for the next."""
    if has_undelivered_batches(iterator) and not iterator._num_yielded and iterator not in dispatched:
        raise RuntimeError(
            f"{call} comes too late: workers are already reading {name}. Make the call before iter(loader) and a "
            "StatefulDataLoader's first state_dict(); in Lightning, first in train_dataloader"
        )


def is_open(iterator: Any) -> bool:
    """Tell whether a pass is under way. An iterator that its loader keeps outlives its pass."""
    if getattr(iterator, "_persistent_workers", False):
        return has_undelivered_batches(iterator)
    return iterator is not None and not getattr(iterator, "_finished", False)


def batches_saved(state: dict[str, Any]) -> int:
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state.get("_num_yielded", 0))


def lacks_stream_state(state: dict[str, Any]) -> bool:
    """Tell whether a loader without workers saved only a count of batches, which it must then skip by itself."""
    return "fetcher_state" in state and (state["fetcher_state"] or {}).get("dataset_iter_state") is None
