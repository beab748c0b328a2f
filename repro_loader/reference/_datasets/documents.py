"""The two forms in which ``PackedTokens`` takes its documents, behind one interface."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._arguments import is_map_style, length, mismatch
from .._shared_bytes import SharedBytes

Integers = NDArray[Any]


def _integers(name: str, value: Any) -> Integers:
    array = value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(mismatch(name, value, "a flat sequence of integers"))
    return array


def _file_behind(array: Integers) -> tuple[str, int] | None:
    """Return the mapped file and the byte at which ``array`` begins in it."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # What was written to a copy-on-write map is not in its file.
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename):
        return None
    if whole.mode == "c" or not array.flags.c_contiguous:
        return None
    return str(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data


class SharedArray:
    """Integers that spawned workers read in place: from their file if they are mapped, or else from shared memory."""

    def __init__(self, array: Integers) -> None:
        self._shape = (array.dtype, len(array))
        self._home: tuple[str, int] | SharedBytes
        if place := _file_behind(array):
            self._home, self.array = place, array
        else:
            self._home = SharedBytes.zeros(array.nbytes)
            self.array = self._home.array.view(array.dtype)
            self.array[:] = array

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        dtype, size = self._shape
        if isinstance(self._home, SharedBytes):
            self.array = self._home.array.view(dtype)
        else:
            self.array = np.asarray(np.memmap(self._home[0], dtype, "r", self._home[1], (size,)))


class FlatDocuments:
    def __init__(self, tokens: Any, offsets: Any) -> None:
        tokens, offsets = _integers("documents", tokens), _integers("offsets", offsets)
        if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != len(tokens):
            ends = f"{offsets[0]} and {offsets[-1]}" if len(offsets) else "nothing"
            raise ValueError(
                f"offsets must begin with 0 and end with the number of tokens, {len(tokens)}, but got {ends}"
            )
        if (backwards := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
            raise ValueError(f"offsets must not decrease, but offsets[{backwards[0] + 1}] does")
        self._tokens, self._offsets = SharedArray(tokens), SharedArray(offsets)

    def lengths(self) -> Integers:
        return np.diff(self._offsets.array)

    def read(self, document: int, size: int, first: int, end: int) -> Integers:
        start = self._offsets.array.item(document)
        return self._tokens.array[start + first : start + end]


class ListedDocuments:
    def __init__(self, documents: Any) -> None:
        if isinstance(documents, (str, bytes)) or not is_map_style(documents):
            raise TypeError(mismatch("documents", documents, "a sequence of token sequences"))
        if length("documents", documents) and np.ndim(documents[0]) == 0 and not isinstance(documents[0], (str, dict)):
            raise TypeError("documents holds single tokens; with offsets= they can be cut into documents")
        self._documents = documents

    def lengths(self) -> Integers:
        count = len(self._documents)
        if count:
            _integers("documents[0]", self._documents[0])
        return np.fromiter((length(f"documents[{n}]", self._documents[n]) for n in range(count)), np.int64, count)

    def read(self, document: int, size: int, first: int, end: int) -> Integers:
        tokens = self._documents[document]
        if len(tokens) != size:
            raise ValueError(f"documents[{document}] has {len(tokens)} tokens, but had {size} when it was counted")
        return _integers(f"documents[{document}]", tokens[first:end])
