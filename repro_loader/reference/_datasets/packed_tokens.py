"""Rows of equal length over documents, packed anew in each epoch.

A row is found with no index of rows. The documents are shuffled once, into a table that all workers share. An epoch
walks through that table with a start and a stride of its own, so each document gets new neighbours. All that a process
keeps for an epoch is the running token count at every 64th step of the walk.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import Any, Literal

import numpy as np
import torch

from .._arguments import boolean, integer, require_choice
from .._random.generators import mix
from .._random.permutation import Permutation
from .documents import FlatDocuments, Integers, ListedDocuments, SharedArray
from .wrapper import MapWrapper

_STEPS_TO_A_MARK = 64
_CHUNK = _STEPS_TO_A_MARK << 9  # documents at a time, which fit in a core's cache
_MOST_DOCUMENTS = 2**31  # so that a step times the stride fits in 64 bits
_PADDING = -1  # in place of a document's number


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
