"""What the seeded wrappers share. Parts of one dataset with equal seeds would draw alike, and are refused."""

from __future__ import annotations

from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset

from .._arguments import integer
from .._epochs.reading import Reading
from .._parts import parts_of
from .._random.generators import ThreadCheck
from .wrapper import Wrapper


class SeededByPosition(Wrapper):
    """A piece that seeds the global generators, and numbers its samples from 0 wherever it stands in a dataset."""

    def __init__(self, seed: int, *, shuffles: bool = False) -> None:
        super().__init__(draws=True, shuffles=shuffles)
        self.seed = integer("seed", seed)
        self._check_thread = ThreadCheck(type(self).__name__)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._check_thread.trust_this_thread()

    def _check_pass(self, reading: Reading) -> None:
        super()._check_pass(reading)
        _require_distinct_seeds(reading)

    def _draws_by_position(self) -> bool:
        return True


def _require_distinct_seeds(reading: Reading) -> None:
    # One look serves all the pieces of a pass, of which there may be thousands.
    if reading.seeds_are_distinct:
        return
    # Other containers, such as StackDataset, may share a seed on purpose to pair an image with its mask.
    for part in parts_of(reading.dataset):
        if isinstance(part, ConcatDataset | ChainDataset) and isinstance(part.datasets, list | tuple):
            _compare_members(part)
    reading.seeds_are_distinct = True


def _compare_members(container: Any) -> None:
    first_with_seed: dict[int, tuple[int, SeededByPosition]] = {}
    for number, member in enumerate(container.datasets):
        for piece in parts_of(member):
            if not isinstance(piece, SeededByPosition) or not piece._draws_by_position():
                continue
            earlier, other = first_with_seed.setdefault(piece.seed, (number, piece))
            # Two subsets of one piece keep its indices, and so their own draws.
            if earlier != number and (other is not piece or container.datasets[earlier] is member):
                kind = type(container).__name__
                raise ValueError(
                    f"members {earlier} and {number} of a {kind} both draw from seed={piece.seed}, so their samples "
                    f"would get the same random numbers in pairs. Give each its own seed, or wrap the whole "
                    f"{kind}"
                )
