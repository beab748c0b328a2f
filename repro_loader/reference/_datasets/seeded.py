"""A dataset whose randomness belongs to the sample, not to the process that loads it."""

from functools import partial
from typing import Any, TypeVar

from torch.utils.data import Dataset

from .._arguments import integer, is_map_style, mismatch
from .._parts import lend_state
from .._random.generators import draws_nothing, preserved_outside_workers, seed_globals
from .wrapper import MapWrapper

T = TypeVar("T")


class SeededDataset(MapWrapper[T]):
    """Make a sample's randomness a function of ``(seed, epoch, index)`` alone.

    The global generators of ``random``, NumPy and torch (CPU) are seeded before each sample, and put back
    afterwards unless this is a worker. Generators that the dataset owns are out of reach. A sampler that repeats
    an index may yield ``(index, occurrence)`` so that the repeats draw differently; a bare index is occurrence 0.
    """

    _WRAPS = "dataset"
    _HANDS_BATCHES_ON = True

    def __init__(self, dataset: Dataset[T] | Any, *, seed: int = 0) -> None:
        if not is_map_style(dataset):
            raise TypeError(mismatch("dataset", dataset, "map-style (SeededStream takes iterables)"))
        self.seed = self._seed_of_positions = integer("seed", seed)
        super().__init__(self.seed)
        self.dataset: Any = dataset
        self._needs_single_reads = False
        lend_state(dataset, self)

    def _read(self, index: int | tuple[int, int], epoch: int) -> Any:
        self._clock.require_trainers_thread()
        with preserved_outside_workers():
            return self._read_seeded(*self._parse(index), epoch)

    def _read_batch(self, indices: list[Any], epoch: int) -> list[T]:
        """Read the batch in one call if that draws nothing. One call cannot give each sample its own stream."""
        requests = [self._parse(index) for index in indices]
        self._clock.require_trainers_thread()
        with preserved_outside_workers():
            if requests and not self._needs_single_reads:
                # In a worker, the collate function goes on from the last sample's stream.
                read = partial(self.dataset.__getitems__, [index for index, _ in requests])
                samples, is_pure = draws_nothing(read, "sample", self.seed, epoch, *requests[-1][1])
                if is_pure and type(samples) is list and len(samples) == len(requests):
                    return samples
                self._needs_single_reads = True
            return [self._read_seeded(index, name, epoch) for index, name in requests]

    def _read_seeded(self, index: int, name: tuple[int, int], epoch: int) -> Any:
        seed_globals("sample", self.seed, epoch, *name)
        return self.dataset[index]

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
