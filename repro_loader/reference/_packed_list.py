"""A list that workers can read without copying it."""

from __future__ import annotations

import pickle
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import TypeVar, overload

import numpy as np
import torch

from ._arguments import integer, require_iterable

T = TypeVar("T")


class PackedList(Sequence[T]):
    """An immutable sequence of records, pickled into one shared buffer.

    Reading a Python object writes its reference count, so forked workers end up copying every page of a plain
    list, and spawned ones get a copy outright. All workers read this buffer in place. Each read returns a fresh
    object, so a transform cannot damage the stored record.
    """

    def __init__(self, records: Iterable[T]) -> None:
        require_iterable("records", records)
        pickles, offsets = bytearray(), array("q", [0])
        for position, record in enumerate(records):
            try:
                pickles += pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(f"records[{position}] ({type(record).__name__}) cannot be pickled: {error}") from error
            offsets.append(len(pickles))
        table = np.frombuffer(offsets, np.uint8)
        buffer = torch.empty(table.size + len(pickles), dtype=torch.uint8, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
        np.concatenate([table, np.frombuffer(pickles, np.uint8)], out=buffer.numpy())
        # Only the tensor is kept: multiprocessing sends it as a handle, but would copy a view of it.
        self._buffer: torch.Tensor = buffer
        self._length = len(offsets) - 1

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
        view = self._buffer.numpy().data
        begin, end = struct.unpack_from("=2q", view, 8 * (index % self._length))
        record: T = pickle.loads(view[8 * (self._length + 1) :][begin:end])
        return record
