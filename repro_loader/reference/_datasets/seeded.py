"""A dataset whose randomness belongs to the sample, not to the process that loads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import Dataset

from .._arguments import integer, is_map_style, mismatch
from .._checkpoints import has_state, lend_state
from .._random.generators import next_draws, preserved_outside_workers, seed_globals
from .batched_reads import may_pass_batches
from .seeding import SeededByPosition

T = TypeVar("T")


class SeededDataset(SeededByPosition, Dataset[T]):
    """Make a sample's randomness a function of ``(seed, epoch, index)`` alone.

    The global generators of ``random``, NumPy and torch (CPU) are seeded before each sample, and put back
    afterwards unless this is a worker. Generators that the dataset owns are out of reach. A sampler that repeats
    an index may yield ``(index, occurrence)`` so that the repeats draw differently; a bare index is occurrence 0.
    """

    _WRAPS = "dataset"

    def __init__(self, dataset: Dataset[T] | Any, *, seed: int = 0) -> None:
        if not is_map_style(dataset):
            raise TypeError(mismatch("dataset", dataset, "map-style (SeededStream takes iterables)"))
        super().__init__(seed)
        self.dataset = dataset
        self._needs_single_reads = False
        if has_state(dataset):
            lend_state(dataset, self)

    def __getitem__(self, index: int | tuple[int, int]) -> T:
        index, name = self._parse(index)
        epoch = self._prepare_to_read()
        with preserved_outside_workers():
            return self._read_one(index, epoch, name)

    @property
    def __getitems__(self) -> Callable[[list[Any]], list[T]] | None:
        return self._read_batch if may_pass_batches(self, SeededDataset, self.dataset) else None

    def _read_batch(self, requests: list[Any]) -> list[T]:
        """Read the batch in one call if that draws nothing. One call cannot give each sample its own stream."""
        if not requests:
            return []
        indices, names = zip(*map(self._parse, requests), strict=True)
        epoch = self._prepare_to_read()
        with preserved_outside_workers():
            if not self._needs_single_reads:
                self._seed(epoch, names[-1])
                untouched = next_draws()
                self._seed(epoch, names[-1])
                samples = self.dataset.__getitems__(list(indices))  # type: ignore[union-attr]
                if next_draws() == untouched and type(samples) is list and len(samples) == len(indices):
                    # In a worker, the collate function goes on from the last sample's stream.
                    self._seed(epoch, names[-1])
                    return samples
                self._needs_single_reads = True
            return [self._read_one(index, epoch, name) for index, name in zip(indices, names, strict=True)]

    def _read_one(self, index: int, epoch: int, name: tuple[int, int]) -> T:
        self._seed(epoch, name)
        sample: T = self.dataset[index]
        return sample

    def _seed(self, epoch: int, name: tuple[int, int]) -> None:
        seed_globals("sample", self.seed, epoch, *name)

    def _parse(self, index: int | tuple[int, int]) -> tuple[int, tuple[int, int]]:
        """Return the index for the wrapped dataset, and the position and occurrence that name the sample."""
        if type(index) is int and index >= 0:
            return index, (index, 0)
        occurrence = 0
        if isinstance(index, tuple):
            if len(index) != 2:
                raise TypeError(mismatch("index", index, "an integer or (index, occurrence)"))
            index, occurrence = index
            occurrence = integer("occurrence", occurrence, 0)
        index = integer("index", index)
        return index, (index + len(self) if index < 0 else index, occurrence)

    def _prepare_to_read(self) -> int:
        self._check_thread()
        return self._epoch_to_read().key
