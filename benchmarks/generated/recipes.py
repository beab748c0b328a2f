"""A recipe says what each reader of a pipeline delivers. The pipeline and its oracle both follow it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from hypothesis import strategies as st

SIZES = (24, 25, 61, 100, 500, 3_000, 20_000, 200_000, 10**6)
RESUME_MISTAKES = ("resume-from-the-start", "resume-too-far")
LATE_MISTAKES = ("late-overlap", "late-loss")
WIDTH = 16  # tokens in a packed row


@lru_cache(maxsize=8)
def _order(size: int, seed: tuple[int, int] | None) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size) if seed else np.arange(size)


@lru_cache(maxsize=4096)
def _tokens(number: int) -> list[int]:
    return np.frombuffer(hashlib.shake_128(str(number).encode()).digest(48), np.uint16).tolist()


@dataclass(frozen=True)
class Recipe:
    source: str  # "indexed", "stream" or "endless"
    size: int
    copies: bool  # every eighth document equals the one before it
    shuffles: bool
    shard: str  # "strided" or "blocks"
    tail: str  # "pad" or "drop"
    packs: bool
    layout: str  # "fields", "time-first", "padded" or "ragged"
    batch: int
    resumes: bool
    mistake: str | None

    def share(self, epoch: int, rank: int, ranks: int, worker: int = 0, workers: int = 1) -> np.ndarray:
        """Return the numbers of the documents that one reader delivers in one pass."""
        order = _order(self.size, (epoch, rank if self.mistake == "seed-per-rank" else 0) if self.shuffles else None)
        if self.mistake == "no-rank-split":
            rank, ranks = 0, 1
        if self.mistake == "no-worker-split":
            worker, workers = 0, 1
        reader, readers = rank * workers + worker, ranks * workers
        own = self._deal(order, reader, readers)
        if readers == 1:
            return own
        if self.mistake == "split-twice":
            return self._deal(own, reader, readers)
        if self.mistake == "wrong-stride":
            return self._deal(order, reader, readers + 1)
        if self.mistake in LATE_MISTAKES:
            kept = len(own) * 3 // 4
            instead = self._deal(order, 0, readers)[kept:] if self.mistake == "late-overlap" else own[:0]
            return np.concatenate([own[:kept], instead])
        return own

    def _deal(self, order: np.ndarray, reader: int, readers: int) -> np.ndarray:
        each = -(-len(order) // readers) if self.tail == "pad" else len(order) // readers
        even = np.resize(order, each * readers)
        return even[reader::readers] if self.shard == "strided" else even[reader * each :][:each]

    def resumed_at(self, position: int) -> int:
        """Return where the pipeline goes on after it was saved at this position."""
        return {"resume-from-the-start": 0, "resume-too-far": position + 2 * self.batch}.get(self.mistake, position)

    def lengths(self, numbers):
        """Return how many tokens a document has, or each in an array of them."""
        is_ragged = self.packs or self.layout in ("padded", "ragged")
        return 10 + self._originals(numbers) * 7919 % 15 * is_ragged

    def tokens(self, number: int) -> list[int]:
        return _tokens(self._originals(int(number)))[: self.lengths(int(number))]

    def _originals(self, numbers):
        return numbers - (numbers % 8 == 7) * self.copies


@st.composite
def recipes(draw: st.DrawFn) -> Recipe:
    source = draw(st.sampled_from(("indexed", "stream", "endless")))
    shuffles, resumes = draw(st.booleans()), draw(st.booleans())
    mistakes = ["no-rank-split", "split-twice", "wrong-stride", *LATE_MISTAKES]
    mistakes += ["no-worker-split"] * (source != "indexed") + ["seed-per-rank"] * shuffles
    mistakes += RESUME_MISTAKES * resumes
    return Recipe(
        source=source,
        size=draw(st.sampled_from(SIZES)),
        copies=draw(st.booleans()),
        shuffles=shuffles,
        shard=draw(st.sampled_from(("strided", "blocks"))),
        tail=draw(st.sampled_from(("pad", "drop"))),
        packs=source != "indexed" and draw(st.booleans()),
        layout=draw(st.sampled_from(("fields", "time-first", "padded", "ragged"))),
        batch=draw(st.sampled_from((1, 2, 3, 8))),
        resumes=resumes,
        mistake=draw(st.sampled_from(mistakes)) if draw(st.booleans()) else None,
    )
