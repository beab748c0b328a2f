"""What is known of a pass as it begins."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._frameworks import running_loop, torch_loaders
from .._frameworks.loop import Loop
from .._parts import parts_of
from .epoch import Epoch, EpochCell


class Leader:
    """A sampler, whose epoch is also that of the pieces that are read through it."""

    def epoch_for(self, reading: Reading) -> Epoch:
        raise NotImplementedError

    def cell_for_workers(self) -> EpochCell:
        """Return a cell that gets the epoch of each pass before its first index is handed out."""
        raise NotImplementedError


@dataclass
class Reading:
    loop: Loop
    # The outermost dataset, and the sampler or batch sampler. Both are None where no loader is at work.
    dataset: Any = None
    indices: Any = None
    iterator: Any = None
    # This is known only while the loader makes its iterator.
    loader: Any = None
    seeds_are_distinct: bool = False

    @classmethod
    def find(cls) -> Reading:
        iterator = torch_loaders.running_iterator()
        if iterator is None:
            return cls(running_loop())
        dataset, indices = torch_loaders.dataset_and_indices(iterator)
        return cls(running_loop(), dataset, indices, iterator, torch_loaders.starting_loader(iterator))

    @property
    def restored(self) -> dict[str, Any] | None:
        return torch_loaders.state_being_restored(self.loader)

    @property
    def can_be_saved(self) -> bool:
        return hasattr(self.iterator, "state_dict")

    @cached_property
    def samplers(self) -> list[Any]:
        return list(parts_of(self.indices))

    @cached_property
    def leader(self) -> Leader | None:
        return next((part for part in self.samplers if isinstance(part, Leader)), None)

    @property
    def has_lightnings_wrapper(self) -> bool:
        """Tell whether Lightning has put a sampler of its own around the program's, to split it over the ranks."""
        return any(type(part).__name__.endswith("DistributedSamplerWrapper") for part in self.samplers)

    @cached_property
    def samplers_number(self) -> int | None:
        """Return the epoch of a sampler that keeps one, as torch's ``DistributedSampler`` does."""
        samplers = (part for part in self.samplers if hasattr(part, "set_epoch") and not hasattr(part, "__getitem__"))
        return next((part.epoch for part in samplers if isinstance(getattr(part, "epoch", None), int)), None)
