"""A blend of datasets whose shares hold in every prefix, with no table of its samples.

The sources are the leaves of a balanced tree. Each node deals its samples to its two sides by rounding: of its first
``n``, the left side gets ``round(n * its share)``. So one walk from the root finds a sample's source and how many that
source has given before, and each level adds at most half a sample to the error.
"""

from __future__ import annotations

import math
import numbers
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from .._arguments import INT64_MAX, integer, is_map_style, mismatch, require_choice
from .._arguments import length as length_of
from .._random.permutation import Permutation
from .seeded import SeededDataset
from .wrapper import MapWrapper


class _Node(NamedTuple):
    left: _Node | int  # a source's number, at a leaf
    right: _Node | int
    numerator: int  # of the left side's share
    denominator: int

    def to_the_left(self, count: int) -> int:
        return (2 * count * self.numerator + self.denominator) // (2 * self.denominator)


def _tree(weights: list[tuple[int, Fraction]]) -> _Node | int:
    if len(weights) == 1:
        return weights[0][0]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = Fraction(sum(weight for _, weight in left), sum(weight for _, weight in weights))
    return _Node(_tree(left), _tree(right), share.numerator, share.denominator)


def _counts(node: _Node | int, count: int) -> dict[int, int]:
    """Return how many of the first ``count`` samples come from each source."""
    if isinstance(node, int):
        return {node: count}
    left = node.to_the_left(count)
    return _counts(node.left, left) | _counts(node.right, count - left)


def _weight(name: str, value: Any) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(mismatch(name, value, "a number"))
    if not 0 <= float(value) < math.inf:
        raise ValueError(mismatch(name, value, "finite and at least 0"))
    return Fraction(float(value))


class Mixture(MapWrapper[Any]):
    """Blend map-style datasets by ``weights``, which need not sum to 1. Both are sequences, or both are mappings.

    ``length`` says what happens when a source runs out. With ``"first_exhausted"`` the epoch ends, so nothing repeats.
    With ``"all_exhausted"`` it ends once every source has been seen whole, and with a number after so many samples; a
    source that runs out then begins another pass, in another order. The mixture is shuffled already, so read it with
    ``shuffle=False`` to keep the shares of every prefix.
    """

    _WRAPS = "datasets"

    def __init__(
        self,
        datasets: Sequence[Any] | Mapping[Any, Any],
        weights: Sequence[float] | Mapping[Any, float],
        *,
        length: int | Literal["first_exhausted", "all_exhausted"],
        seed: int = 0,
    ) -> None:
        self._names, weights = _names_and_weights(datasets, weights)
        self.datasets = [datasets[name] for name in self._names]
        self.seed = integer("seed", seed)
        for name, dataset in zip(self._names, self.datasets, strict=True):
            if not is_map_style(dataset):
                raise TypeError(mismatch(f"datasets[{name!r}]", dataset, "map-style"))
        self._sizes = [length_of(f"datasets[{name!r}]", datasets[name]) for name in self._names]
        shares = [_weight(f"weights[{name!r}]", weights[name]) for name in self._names]
        if not (used := [(source, share) for source, share in enumerate(shares) if share]):
            raise ValueError("weights must have one above 0")
        if empty := [self._names[source] for source, _ in used if not self._sizes[source]]:
            raise ValueError(f"datasets[{empty[0]!r}] is empty, but its weight is not 0")
        self._root = _tree(used)
        self._length = self._length_for(length) if isinstance(length, str) else integer("length", length, 1, INT64_MAX)
        self._orders: dict[int, tuple[tuple[int, int], Permutation]] = {}  # of each source's latest pass
        super().__init__(self.seed, shuffles=True)

    def _length_for(self, policy: str) -> int:
        require_choice("length", policy, ("first_exhausted", "all_exhausted"))

        def is_reached(count: int) -> bool:
            spare = [self._sizes[source] - given for source, given in _counts(self._root, count).items()]
            return min(spare) < 0 if policy == "first_exhausted" else max(spare) <= 0

        if not is_reached(INT64_MAX - 1):
            raise ValueError(f"length={policy!r} would be beyond 2**63, since a weight is so small; give a number")
        return bisect_left(range(INT64_MAX), True, key=is_reached) - (policy == "first_exhausted")

    def __len__(self) -> int:
        return self._length

    def source_of(self, index: int) -> Any:
        """Return the key or the position, in ``datasets``, of the source of this sample."""
        return self._names[self._locate(self._position(index))[0]]

    def _locate(self, index: int) -> tuple[int, int]:
        """Return a sample's source, and how many samples that has given before."""
        node = self._root
        while not isinstance(node, int):
            left = node.to_the_left(index)
            node, index = (node.left, left) if node.to_the_left(index + 1) > left else (node.right, index - left)
        return node, index

    def _read(self, index: int, epoch: int) -> Any:
        source, given = self._locate(self._position(index))
        dataset, size = self.datasets[source], self._sizes[source]
        if len(dataset) != size:
            name = self._names[source]
            raise ValueError(f"datasets[{name!r}] has {len(dataset)} samples, but had {size} when it was mixed")
        passes, place = divmod(given, size)
        if (latest := self._orders.get(source)) is None or latest[0] != (epoch, passes):
            order = Permutation(size, "mixture", self.seed, epoch, source, passes)
            latest = self._orders[source] = (epoch, passes), order
        position = latest[1].at(place)
        # The pass's number gives a repeated sample other augmentation.
        return dataset[position, passes] if isinstance(dataset, SeededDataset) else dataset[position]

    def _wrapped(self) -> Sequence[Any]:
        return self.datasets


def _names_and_weights(datasets: Any, weights: Any) -> tuple[list[Any], Any]:
    if not isinstance(datasets, (Mapping, Sequence)):
        raise TypeError(mismatch("datasets", datasets, "a sequence or a mapping of datasets"))
    if isinstance(datasets, Mapping):
        if not isinstance(weights, Mapping) or weights.keys() != datasets.keys():
            raise ValueError(mismatch("weights", weights, f"a mapping with the keys {list(datasets)}"))
        return list(datasets), weights
    if isinstance(weights, Mapping) or length_of("weights", weights) != len(datasets):
        raise ValueError(mismatch("weights", weights, f"a sequence of {len(datasets)} numbers"))
    return list(range(len(datasets))), weights.tolist() if hasattr(weights, "tolist") else weights
