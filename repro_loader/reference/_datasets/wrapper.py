"""What the wrappers of datasets and streams share: they pass the epoch on to what they wrap."""

from __future__ import annotations

from typing import Any, ClassVar

from .._arguments import integer, length
from .._epochs.epoch import Epoch, Origin
from .._epochs.passes import Piece, lead
from .._parts import forward_epoch


class Wrapper(Piece):
    # The name of the public attribute that holds what is wrapped.
    _WRAPS: ClassVar[str]
    _forwarded: Epoch | None = None

    @property
    def _wrapped(self) -> Any:
        return getattr(self, self._WRAPS)

    def set_epoch(self, epoch: int) -> None:
        """Call before iterating. It reaches persistent workers, and whatever is wrapped in them.

        Until the first call, the epoch is that of the loader's sampler or of the framework, or a count of passes.
        """
        if self._tell_epoch(epoch) and (own := self._clock.own) is not None:
            self._forward(own)

    def __len__(self) -> int:
        return length(self._WRAPS, self._wrapped)

    def _epoch_to_read(self) -> Epoch:
        """Return the epoch, first passing it to this process's copy of what is wrapped if that is behind."""
        epoch = super()._epoch_to_read()
        if epoch != self._forwarded and epoch.origin is not Origin.COUNTED:
            self._forward(epoch)
        return epoch

    def _forward(self, epoch: Epoch) -> None:
        # Inner wrappers follow the pass by themselves, and calling set_epoch would end that.
        self._forward_to_parts(epoch.number, except_to=() if epoch.origin is Origin.SET else Wrapper)
        if epoch.origin is Origin.SET:
            lead(self, Epoch(epoch.number))
        self._forwarded = epoch

    def _forward_to_parts(self, epoch: int, except_to: type | tuple[()]) -> None:
        forward_epoch(self._wrapped, epoch, except_to=except_to)


class MapWrapper(Wrapper):
    """A dataset with a length of its own, whose samples are a function of the index and the epoch."""

    def _read(self, index: int, epoch: int) -> Any:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        return self._read(self._position(index), self._epoch_to_read().key)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """A batch asks for the epoch once."""
        if type(self).__getitem__ is not MapWrapper.__getitem__:  # A subclass's own must not be bypassed.
            return [self[index] for index in indices]
        epoch = self._epoch_to_read().key
        return [self._read(self._position(index), epoch) for index in indices]

    def _position(self, index: int) -> int:
        index, size = index if type(index) is int else integer("index", index), len(self)
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of length {size}")
        return index % size
