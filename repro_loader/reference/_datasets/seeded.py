"""A dataset whose randomness belongs to the sample, not to the process that loads it."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from torch.utils.data import ChainDataset, ConcatDataset, Dataset

from .._arguments import integer, is_map_style, mismatch
from .._frameworks.reader import Reader
from .._parts import lend_state, parts_of
from .._random.generators import draws_nothing, preserved_outside_workers, seed_globals
from .wrapper import MapWrapper, Wrapper

T = TypeVar("T")


class Seeded(Wrapper):
    """A piece that seeds the global generators, and numbers its samples from 0 wherever it stands in a dataset."""

    _draws_by_position = True

    def __init__(self, seed: int, *, shuffles: bool = False) -> None:
        self.seed = integer("seed", seed)
        super().__init__(self.seed, shuffles=shuffles)

    def _check_pass(self, reader: Reader) -> None:
        super()._check_pass(reader)
        # One look serves all the pieces of a pass, of which there may be thousands.
        for part in () if reader.seeds_are_compared else parts_of(reader.dataset):
            # Other containers, such as StackDataset, may share a seed on purpose to pair an image with its mask.
            if isinstance(part, ConcatDataset | ChainDataset) and isinstance(part.datasets, list | tuple):
                _require_distinct_seeds(type(part).__name__, part.datasets)
        reader.seeds_are_compared = True


def _require_distinct_seeds(container: str, members: Any) -> None:
    first_with_seed: dict[int, tuple[int, Seeded]] = {}
    for number, member in enumerate(members):
        for piece in (part for part in parts_of(member) if isinstance(part, Seeded) and part._draws_by_position):
            earlier, other = first_with_seed.setdefault(piece.seed, (number, piece))
            # Two subsets of one piece keep its indices, and so their own draws.
            if earlier != number and (other is not piece or members[earlier] is member):
                raise ValueError(
                    f"members {earlier} and {number} of a {container} both draw from seed={piece.seed}, so their "
                    f"samples would get the same random numbers in pairs. Give each its own seed, or wrap the whole"
                )


class SeededDataset(Seeded, MapWrapper[T]):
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
        super().__init__(seed)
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
