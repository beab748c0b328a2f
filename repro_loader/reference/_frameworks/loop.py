"""What a pass needs to know of the loop that runs it."""

from __future__ import annotations

from typing import Any


class Loop:
    """A hand-written loop. Each framework overrides what it does otherwise."""

    # Whether the count is of training epochs. A count of a loader's passes may stand still, and is in no checkpoint.
    counts_epochs = False
    # None where the framework does not know.
    is_training: bool | None = None
    # Whether it deals what it reads out to several ranks, and whether it would if it were given a plain DataLoader.
    splits_batches = False
    would_split_samplers = False
    would_split_streams = False
    # Whether it ends every epoch at the length that the loader had at first.
    keeps_first_length = False
    # Whether it edits a StatefulDataLoader's state, and so relies on a stream's being resumed by the count of batches.
    edits_loader_state = False
    # Whether it is starting this pass before it has given its count to the sampler.
    tells_sampler_late = False

    def count(self) -> int | None:
        """Return the framework's number for this pass."""
        return None

    def restarts(self, dataset: object) -> int | None:
        """Return how often the loader of ``dataset`` has been started again in this epoch, if the framework knows."""
        return None

    def trusts_the_sampler(self, dataset: object) -> bool:
        """Tell whether the framework runs on several ranks and leaves the split to a ``DistributedSampler``."""
        return False

    def require_resumable(self, dataset: object, restored: dict[str, Any] | None) -> None:
        """Raise if the framework is resuming the loader of ``dataset`` where it would lose or repeat batches."""

    def require_room(self, dataset: object, samples: int) -> None:
        """Raise if the framework would end a resumed epoch before so many more samples."""

    def require_true_count(self) -> None:
        """Raise if the count is known to have been lost in a resume."""
