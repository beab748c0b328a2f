"""Rows of equal length over documents, packed anew in each epoch.

A row is found with no index of rows. The documents are shuffled once, into a table that all workers share. An epoch
walks through that table with a start and a stride of its own, so each document gets new neighbours. All that a process
keeps for an epoch is the running token count at every 64th step of the walk.
"""

import math
import mmap
from bisect import bisect_right
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from .._arguments import boolean, integer, is_map_style, length, mismatch, require_choice
from .._random.generators import mix
from .._random.permutation import Permutation
from .._shared_bytes import SharedBytes
from .wrapper import MapWrapper

_STEPS_TO_A_MARK = 64
_CHUNK = _STEPS_TO_A_MARK << 9  # documents at a time, which fit in a core's cache
_MOST_DOCUMENTS = 2**31  # so that a step times the stride fits in 64 bits
_PADDING = -1  # in place of a document's number
Integers = NDArray[Any]


class _Walk:
    """One epoch's order of the table's slots."""

    def __init__(self, lengths: Integers, key: tuple[int, int] | None) -> None:
        count = len(lengths)
        self.first, self.stride = 0, 1
        if key is not None:
            self.first, self.stride = (int(n) % count for n in np.frombuffer(mix(("packing", *key), 16), "<u8"))
            while math.gcd(self.stride, count) != 1:  # Only then does the walk reach every slot.
                self.stride += 1
        marks = np.zeros(-(-count // _STEPS_TO_A_MARK) + 1, np.int64)
        for start in range(0, count, _CHUNK):
            slots = (np.arange(start, min(start + _CHUNK, count)) * self.stride + self.first) % count
            sums = np.add.reduceat(lengths[slots], np.arange(0, len(slots), _STEPS_TO_A_MARK), dtype=np.int64)
            marks[start // _STEPS_TO_A_MARK + 1 :][: len(sums)] = sums
        self.marks = np.cumsum(marks, out=marks).data


class PackedTokens(MapWrapper[dict[str, torch.Tensor]]):
    """Join documents end to end, in another order each epoch, and cut them into rows of ``row_length`` tokens.

    ``documents`` is a sequence of token sequences or, with ``offsets``, one flat array such as a ``numpy.memmap``, in
    which document ``i`` is ``documents[offsets[i]:offsets[i + 1]]``. Nothing is put between documents.

    A row holds ``input_ids``, ``position_ids``, which start at 0 with the row and with each document, and
    ``document_ids``, which are -1 for padding. ``tail`` says whether the last row is padded or dropped. Each row
    begins with the last ``overlap`` tokens of the one before; 1 suits inputs and targets that are cut from one row.
    """

    _WRAPS = "_documents"

    def __init__(
        self,
        documents: Any,
        row_length: int,
        *,
        offsets: Any = None,
        overlap: int = 0,
        tail: Literal["pad", "drop"] = "pad",
        pad_token: int = 0,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self.row_length = integer("row_length", row_length, 1)
        self._advance = self.row_length - integer("overlap", overlap, 0, self.row_length - 1)
        require_choice("tail", tail, ("pad", "drop"))
        self.shuffle = boolean("shuffle", shuffle)
        self.pad_token, self.seed = integer("pad_token", pad_token), integer("seed", seed)
        self._documents = ListedDocuments(documents) if offsets is None else FlatDocuments(documents, offsets)
        lengths = self._documents.lengths()
        integer("len(documents)", len(lengths), 0, _MOST_DOCUMENTS)
        self._tokens = int(lengths.sum(dtype=np.int64))
        if not self._tokens or (tail == "drop" and self._tokens < self.row_length):
            raise ValueError(f"the documents hold {self._tokens} tokens, which make no row with tail={tail!r}")
        full_rows, rest = divmod(max(self._tokens - overlap, 1), self._advance)
        self._rows = max(1, full_rows + (tail == "pad" and rest > 0))
        order = _shuffled(len(lengths), self.seed) if shuffle else np.arange(len(lengths), dtype=np.uint32)
        self._order = SharedArray(order)
        self._lengths = SharedArray(lengths.astype(np.min_scalar_type(lengths.max()))[order])
        self._counting = np.arange(self.row_length)
        self._walk: tuple[int, _Walk] | None = None
        super().__init__(self.seed if shuffle else None, shuffles=shuffle)

    def __len__(self) -> int:
        return self._rows

    def _read(self, index: int, epoch: int) -> dict[str, torch.Tensor]:
        walk, lengths, order = self._walk_of(epoch), self._lengths.array.data, self._order.array.data
        count, stride, start = len(lengths), walk.stride, self._position(index) * self._advance
        mark = bisect_right(walk.marks, start) - 1
        slot, skipped = (mark * _STEPS_TO_A_MARK * stride + walk.first) % count, start - walk.marks[mark]
        while skipped >= (size := lengths[slot]):
            slot, skipped = (slot + stride) % count, skipped - size
        tokens, positions, documents = (np.empty(self.row_length, np.int64) for _ in range(3))
        filled, wanted = 0, min(self.row_length, self._tokens - start)
        while filled < wanted:
            size, document = lengths[slot], order[slot]
            end = min(wanted, filled + size - skipped)
            tokens[filled:end] = self._documents.read(document, size, skipped, skipped + end - filled)
            positions[filled:end], documents[filled:end] = self._counting[: end - filled], document
            filled, slot, skipped = end, (slot + stride) % count, 0
        if filled < self.row_length:
            tokens[filled:], documents[filled:] = self.pad_token, _PADDING
            positions[filled:] = self._counting[: self.row_length - filled]
        return {
            "input_ids": torch.from_numpy(tokens),
            "position_ids": torch.from_numpy(positions),
            "document_ids": torch.from_numpy(documents),
        }

    def _walk_of(self, epoch: int) -> _Walk:
        epoch = epoch if self.shuffle else 0
        if (latest := self._walk) is None or latest[0] != epoch:
            latest = self._walk = epoch, _Walk(self._lengths.array, (self.seed, epoch) if self.shuffle else None)
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_walk": None}


def _shuffled(count: int, seed: int) -> Integers:
    permutation, order = Permutation(count, "documents", seed), np.empty(count, np.uint32)
    for start in range(0, count, _CHUNK):
        order[start : start + _CHUNK] = permutation(np.arange(start, min(start + _CHUNK, count), dtype=np.uint64))
    return order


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
