"""Rows of generator states in shared memory."""

from __future__ import annotations

import pickle
import struct
import zlib

import numpy as np
import torch

from ._generators import GlobalStates

_HEADER = struct.Struct("=II")
# The three states pickle to about 11 kB.
_ROW_BYTES = 16 * 1024


class StateTable:
    """Each row holds a count and a state. A checksum stands in for a lock, which a killed writer would keep."""

    def __init__(self, rows: int) -> None:
        self._rows: torch.Tensor = torch.zeros(rows, _ROW_BYTES, dtype=torch.uint8, device="cpu")
        self._rows.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, torch.Tensor]) -> None:
        # Plain pickling and deepcopy give a private tensor, which forked workers would not share.
        self._rows = state["_rows"].share_memory_()  # type: ignore[no-untyped-call]

    def clear(self) -> None:
        self._rows.numpy().fill(0)

    def store(self, row: int, count: int, states: GlobalStates) -> None:
        body = pickle.dumps((count, states))
        record = _HEADER.pack(len(body), zlib.crc32(body)) + body
        self._rows.numpy()[row, : len(record)] = np.frombuffer(record, np.uint8)

    def load(self, row: int) -> tuple[int, GlobalStates | None]:
        """Return the row's count and state, or ``(0, None)`` if it is empty or half written."""
        record = self._rows.numpy()[row].tobytes()
        size, checksum = _HEADER.unpack_from(record)
        body = record[_HEADER.size : _HEADER.size + size]
        if not size or zlib.crc32(body) != checksum:
            return 0, None
        count, states = pickle.loads(body)
        return count, states
