"""A list that workers can read without copying it."""

import io
import pickle
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import torch

from ._arguments import integer, require_iterable
from ._shared_bytes import SharedBytes

T = TypeVar("T")


class PackedList(Sequence[T]):
    """An immutable sequence of records, pickled into one shared buffer.

    Reading a Python object writes its reference count, so forked workers end up copying every page of a plain
    list, and spawned ones get a copy outright. All workers read this buffer in place. Each read returns a fresh
    object, so a transform cannot damage the stored record. Of a tensor that is a view, only its own elements are
    stored.
    """

    def __init__(self, records: Iterable[T]) -> None:
        require_iterable("records", records)
        pickles, offsets = io.BytesIO(), array("q", [0])
        pickler = CompactPickler(pickles, pickle.HIGHEST_PROTOCOL)
        for position, record in enumerate(records):
            try:
                pickler.dump(record)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(f"records[{position}] ({type(record).__name__}) cannot be pickled: {error}") from error
            # Each record must load without those before it.
            pickler.clear_memo()
            offsets.append(pickles.tell())
        sections = [np.frombuffer(offsets, np.uint8), np.frombuffer(pickles.getbuffer(), np.uint8)]
        self._buffer = SharedBytes.zeros(sum(section.size for section in sections))
        np.concatenate(sections, out=self._buffer.array)
        self._length = len(offsets) - 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_buffer"], torch.Tensor):
            # Version 0.1.0 pickled the buffer as a tensor, and such files may be in a cache.
            self._buffer = SharedBytes(state["_buffer"].numpy())

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[position] for position in range(self._length)[index]]
        index = integer("index", index)
        if not -self._length <= index < self._length:
            raise IndexError(f"index {index} is out of range for a PackedList of {self._length} records")
        view = self._buffer.array.data
        begin, end = struct.unpack_from("=2q", view, 8 * (index % self._length))
        record: T = pickle.loads(view[8 * (self._length + 1) :][begin:end])
        return record


class CompactPickler(pickle.Pickler):
    """torch pickles a tensor's whole storage, so each row of a table would carry the table."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not _is_part_of_its_storage(value):
            return NotImplemented
        own = value.detach().clone().requires_grad_(value.requires_grad).as_subclass(type(value))
        vars(own).update(vars(value))
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]


def _is_part_of_its_storage(tensor: torch.Tensor) -> bool:
    # A parameter is pickled through a plain tensor, which comes here in its turn.
    if tensor.layout != torch.strided or tensor.is_nested or isinstance(tensor, torch.nn.Parameter):
        return False
    return tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
