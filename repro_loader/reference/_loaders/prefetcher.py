"""Loading, pinning and copying batches in a background thread."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from .._arguments import epoch_number, integer, length, require_iterable
from .._epochs.passes import Leader, set_epoch_in
from .._frameworks import accelerate
from .._parts import has_state, lend_state, parts_of
from .._splits import require_split_loader
from .dispatcher import Dispatcher
from .transfer import Transfer, resolve_device

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Keep up to ``depth`` batches of ``loader`` ready, pinned and (unless ``to_device=False``) on ``device``.

    ``device`` defaults to the one that is current in the thread that creates the prefetcher. On CUDA, copies run
    on a side stream and are safe to use on the consumer's current stream. With no accelerator, batches pass through
    unchanged. An exception arrives after the batches that preceded it. Dropping the iterator stops the thread.
    Attributes such as ``sampler`` and ``dataset`` are the loader's. If it has ``state_dict``, this one gives the state
    as of the last batch that the loop took.

    A loader without workers runs in the background thread, where it would race the trainer for the global
    generators. Give a loader that draws from them at least one worker. A loader that accelerate has prepared is
    read in the caller's thread.
    """

    def __init__(
        self,
        loader: Iterable[T],
        device: torch.device | str | int | None = None,
        *,
        depth: int = 2,
        to_device: bool = True,
    ) -> None:
        require_iterable("loader", loader)
        self.loader = loader
        self.depth = integer("depth", depth, 1)
        self.device = resolve_device(device)
        self.to_device = to_device
        self._transfer = Transfer(self.device, to_device)
        self._reading = _Reading(loader)
        self._last_set_epoch: int | None = None
        if has_state(loader):
            lend_state(self._reading, self)
        # A loader of the program's own that has a state asks its sampler in step with its batches.
        for part in parts_of(loader) if not has_state(loader) or hasattr(loader, "next_iter_state") else ():
            if isinstance(part, Leader):
                part._is_prefetched = True

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to the loader or, if it has no ``set_epoch``, to its sampler and dataset."""
        epoch = epoch_number(epoch)
        self._reading.stop()
        if epoch != self._last_set_epoch:
            self._last_set_epoch, self._reading.snapshot = epoch, None
        set_epoch_in(self.loader, epoch=epoch)

    def __len__(self) -> int:
        return length("loader", self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[T]:
        self._reading.stop()
        require_split_loader(self.loader)
        open_passes = len(accelerate.open_loaders())
        # Starting a loader forks, and draws its seeds from the global generator: both belong in the caller's thread.
        batches: Iterator[Any] = ((batch, self._reading.take_snapshot()) for batch in self.loader)
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        if accelerate.is_accelerates(self.loader) or len(accelerate.open_loaders()) > open_passes:
            # accelerate takes its loader's position for the loop's, and runs collectives in it. It reads ahead itself.
            for batch, _ in batches:
                yield self._transfer.finish(batch, None)
            return
        dispatcher = self._reading.dispatcher = Dispatcher(1, self.depth - 1)
        with dispatcher:
            dispatcher.start("repro-loader-prefetch", dispatcher.read, _transferred(batches, self._transfer))
            del batches
            while (ready := dispatcher.wait_for_item(0)) is not None:
                transferred, self._reading.snapshot = ready
                yield self._transfer.finish(*transferred)
            if dispatcher.is_stopping:
                raise RuntimeError(
                    "this iteration of the Prefetcher was ended by set_epoch or by a newer iteration, or by "
                    "load_state_dict"
                )
        dispatcher.raise_any_error()
        self._reading.snapshot = None


def _transferred(batches: Iterator[Any], transfer: Transfer) -> Iterator[tuple[Any, set[int]]]:
    transfer.enter_thread()
    for batch, snapshot in batches:
        yield (transfer.begin(batch), snapshot), {0}


class _Reading:
    """The thread of the latest iteration, and the loader's state just after the batch that the loop took last.

    It is apart from the prefetcher, which borrows its methods, so that nothing refers back to that.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.dispatcher = Dispatcher()
        # With no snapshot, nothing has been read ahead and the loader speaks for itself.
        self.snapshot: Any = None

    def stop(self) -> None:
        # A loader with persistent workers has a single iterator, which two threads must not share.
        self.dispatcher.stop_and_join()
        self.dispatcher.wait_until_ended()

    def take_snapshot(self) -> Any:
        try:
            # A state may refer to objects that the next batch changes.
            return copy.deepcopy(self._loader.state_dict()) if has_state(self._loader) else None
        except Exception as error:
            # A program that never saves must not fail for it.
            return error.with_traceback(None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.snapshot is None or args or kwargs:
            return self._loader.state_dict(*args, **kwargs)
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        return copy.deepcopy(self.snapshot)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.stop()
        self.snapshot = None
        return self._loader.load_state_dict(*args, **kwargs)
