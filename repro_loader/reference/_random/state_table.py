"""Rows of generator states in shared memory."""

from __future__ import annotations

import pickle
import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from .._shared_bytes import SharedBytes
from .generators import GlobalStates

_HEADER = struct.Struct("=II")
# The three states pickle to about 11 kB.
_ROW_BYTES = 16 * 1024


class StateTable:
    """Each row holds a count and a state. A checksum stands in for a lock, which a killed writer would keep."""

    def __init__(self, rows: int) -> None:
        self._memory = SharedBytes.zeros(rows * _ROW_BYTES)

    def __setstate__(self, state: dict[str, SharedBytes]) -> None:
        # Plain pickling and deepcopy give private bytes, which forked workers would not share.
        self._memory = state["_memory"].shared()

    @property
    def _rows(self) -> NDArray[np.uint8]:
        return self._memory.array.reshape(-1, _ROW_BYTES)

    def clear(self) -> None:
        self._rows.fill(0)

    def store(self, row: int, count: int, states: GlobalStates) -> None:
        body = pickle.dumps((count, states))
        record = _HEADER.pack(len(body), zlib.crc32(body)) + body
        self._rows[row, : len(record)] = np.frombuffer(record, np.uint8)

    def load(self, row: int) -> tuple[int, GlobalStates | None]:
        """Return the row's count and state, or ``(0, None)`` if it is empty or half written."""
        record = self._rows[row].tobytes()
        size, checksum = _HEADER.unpack_from(record)
        body = record[_HEADER.size : _HEADER.size + size]
        if not size or zlib.crc32(body) != checksum:
            return 0, None
        count, states = pickle.loads(body)
        return count, states
