"""What the wrappers of streams share."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import get_worker_info

from . import _frameworks
from ._consumed_state import has_state
from ._source import Passes
from ._wrapper import Wrapper


class StreamWrapper(Wrapper):
    """It has no state. A ``StatefulDataLoader`` resumes it by reading the epoch again up to the saved batch."""

    def __init__(self, *, draws: bool) -> None:
        super().__init__(draws=draws)
        self._passes = Passes(self._WRAPS)

    def _begin_pass(self) -> int:
        """Return the epoch of a pass that begins in this process."""
        epoch = self._epoch_to_read()
        self._epoch.note_pass()
        if get_worker_info() is None:
            self._warn_of_misuse()
        return epoch

    def _before_workers_start(self, loader: Any) -> None:
        super()._before_workers_start(loader)
        self._passes.before_workers_start(self._wrapped)
        self._warn_of_misuse()

    def _warn_of_misuse(self) -> None:
        """Subclasses add what they can see from the rank as a pass begins."""
        # Of a loader with a length and no state, Lightning warns by itself.
        if _frameworks.resumes_in_mid_epoch() and not _has_length(self._wrapped):
            warnings.warn(
                "Lightning cannot resume a stream that has no length in mid-epoch: it starts the epoch again or, "
                "with a StatefulDataLoader, skips a batch. Give the stream a __len__ and use a StatefulDataLoader, "
                "or save between epochs",
                stacklevel=2,
            )
        restored = _frameworks.state_being_restored()
        if restored is None or restored.get("_iterator_finished"):
            return
        if _frameworks.resumes_after_a_last_batch():
            warnings.warn(
                "Lightning saved this StatefulDataLoader before it had seen the end of its stream, so the first "
                "resumed epoch will be empty. Use a plain DataLoader with checkpoints between epochs",
                stacklevel=2,
            )
        elif _frameworks.dispatcher_restores_workers():
            warnings.warn(
                "accelerate's state of a dispatched stream counts batches that its workers had only read ahead, so "
                "this resume skips some. Resume with skip_first_batches, or use num_workers=0",
                stacklevel=2,
            )
        elif has_state(self._wrapped):
            warnings.warn(
                f"the state_dict of the wrapped {type(self._wrapped).__name__} was not saved, so it is resumed by "
                "reading the epoch again. That is right if its order depends on set_epoch alone; otherwise give "
                "the stream to StatefulDataLoader unwrapped",
                stacklevel=2,
            )


def _has_length(stream: Any) -> bool:
    # A wrapper has __len__ even where what it wraps has none.
    try:
        len(stream)
    except TypeError:
        return False
    return True
