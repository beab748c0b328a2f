"""A warning for parts of one dataset that have equal seeds, and so give their first samples equal draws."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset

from ._parts import parts_of


class SeededByPosition:
    """A piece that numbers its samples from 0, wherever it stands in a larger dataset."""

    seed: int
    _seeds_were_compared = False

    def _draws_by_position(self) -> bool:
        return True

    def _compare_seeds(self, root: object) -> None:
        """Look through the dataset ``root``, once for all the pieces in it."""
        if self._seeds_were_compared or root is None:
            return
        parts = list(parts_of(root))
        for part in (self, *parts):
            if isinstance(part, SeededByPosition):
                part._seeds_were_compared = True
        # Other containers, such as StackDataset, may share a seed on purpose to pair an image with its mask.
        for part in parts:
            if isinstance(part, ConcatDataset | ChainDataset) and isinstance(part.datasets, list | tuple):
                _warn_of_equal_seeds(part)


def _warn_of_equal_seeds(container: Any) -> None:
    first_with_seed: dict[int, tuple[int, SeededByPosition]] = {}
    for number, member in enumerate(container.datasets):
        for piece in parts_of(member):
            if not isinstance(piece, SeededByPosition) or not piece._draws_by_position():
                continue
            earlier, other = first_with_seed.setdefault(piece.seed, (number, piece))
            # Two subsets of one piece keep its indices, and so their own draws.
            if earlier != number and (other is not piece or container.datasets[earlier] is member):
                kind = type(container).__name__
                warnings.warn(
                    f"members {earlier} and {number} of a {kind} both draw from seed={piece.seed}, so their samples "
                    f"get the same random numbers in pairs. Give each its own seed, or wrap the {kind} and not its "
                    "members",
                    stacklevel=2,
                )
                return
