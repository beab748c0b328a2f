"""What the wrappers of datasets and streams share: they pass the epoch on to what they wrap."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from torch.utils.data import Dataset, StackDataset, Subset, get_worker_info

from .._arguments import epoch_number, integer, length
from .._epochs.clock import UNTOLD, Epoch, Origin
from .._epochs.passes import Piece, current_pass, leader_of, pieces_in, set_epoch_in, take_epoch
from .._frameworks import accelerate, find_reader, torch_loaders
from .._parts import forward_epoch

T = TypeVar("T")


class Wrapper(Piece):
    # The name of the public attribute that holds what is wrapped.
    _WRAPS: ClassVar[str]
    _forwarded: Epoch | None = None

    def _wrapped(self) -> Sequence[Any]:
        return [getattr(self, self._WRAPS)]

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating. It reaches persistent workers, and whatever is wrapped in them.

        Until the first call, the epoch is that of the loader's sampler or of the framework, or a count of passes.
        """
        number = epoch_number(epoch)
        if get_worker_info() is None and (prepared := accelerate.loader_that_counts(number, self)) is not None:
            self._hear_accelerate(prepared)
            return
        take_epoch(self._clock, number)
        set_epoch_in(*self._wrapped(), epoch=number)
        self._forwarded = self._clock.own

    def _hear_accelerate(self, prepared: Any) -> None:
        reader = find_reader(torch_loaders.reader_of(prepared))
        for piece in pieces_in(self):
            piece._clock.hear_count(prepared.iteration, torch_loaders.progress(reader.iterator))
            # Persistent workers begin their later passes unseen.
            if prepared.persistent_workers and leader_of(reader) is None:
                piece._clock.require_own_epoch_to_move(prepared.iteration, reader)

    def _forward(self, epoch: Epoch) -> Epoch:
        """Pass the epoch to this process's copy of what is wrapped, if that is behind. Pieces follow by themselves."""
        if epoch != self._forwarded and epoch.origin is not Origin.COUNTED:
            forward_epoch(*self._wrapped(), epoch=epoch.number, except_to=Wrapper)
            self._forwarded = epoch
        return epoch


class MapWrapper(Wrapper, Dataset[T]):
    """A map-style piece. A batch asks for the epoch once."""

    # Whether a batch is worth reading at once only if the wrapped dataset can do so.
    _HANDS_BATCHES_ON = False

    def _read(self, index: Any, epoch: int) -> T:
        raise NotImplementedError

    def _read_batch(self, indices: list[Any], epoch: int) -> Any:
        return [self._read(index, epoch) for index in indices]

    def _epoch_to_read(self) -> int:
        clock = self._clock
        if (current := current_pass()) is None:
            count = None if clock.own else find_reader().count
            return self._forward((clock.cell.get() or UNTOLD) if count is None else Epoch(count)).key
        if clock.read_in is not current.token:
            self._key, clock.read_in = self._forward(current.epoch_of(clock)).key, current.token
        return self._key

    def __len__(self) -> int:
        return length(self._WRAPS, *self._wrapped())

    def __getitem__(self, index: Any) -> T:
        return self._read(index, self._epoch_to_read())

    @property
    def __getitems__(self) -> Callable[[list[Any]], Any] | None:
        # A subclass's own __getitem__ must not be bypassed.
        if type(self).__getitem__ is not MapWrapper.__getitem__:
            return None
        if self._HANDS_BATCHES_ON and not has_batched_reads(*self._wrapped()):
            return None
        return lambda indices: self._read_batch(indices, self._epoch_to_read())

    def _position(self, index: int) -> int:
        index, size = index if type(index) is int else integer("index", index), len(self)
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of length {size}")
        return index % size


def has_batched_reads(dataset: object) -> bool:
    """Tell whether ``__getitems__`` is there and can save anything. torch's containers always have it."""
    if type(dataset) is Subset:
        return has_batched_reads(dataset.dataset)
    if type(dataset) is StackDataset:
        members = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return any(map(has_batched_reads, members))
    return callable(getattr(dataset, "__getitems__", None))
