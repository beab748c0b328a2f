"""The three samplers, which differ in how they group the ranks and in what a position counts."""

import math
import numbers
from collections.abc import Iterable, Sized
from typing import Any, Literal

import torch
from torch.utils.data import ConcatDataset

from .._arguments import INT64_MAX, integer, mismatch, require_choice, require_iterable
from .base import Dealer, require_a_full_round, share_of
from .progress import Share


class DistributedSampler(Dealer, torch.utils.data.DistributedSampler[int]):  # type: ignore[override]
    """Deal one order out to the ranks in turn. Five unshuffled samples on three ranks::

                 tail="pad"   tail="drop"   tail="exact"
        rank 0      0 3           0             0 3
        rank 1      1 4           1             1 4
        rank 2      2 0           2             2

    ``exact`` is for evaluation: its uneven ranks would hang a collective in each step. A shuffling sampler that
    spans the process group takes rank 0's seed, so that rank must construct it too.
    """


class ElasticSampler(Dealer, torch.utils.data.DistributedSampler[int]):  # type: ignore[override]
    """Deal one order out to any number of ranks, and resume it in mid-epoch on any other number.

    The state is a position in the global order, so it assumes that all ranks have consumed equally many samples,
    as they have after a synchronous step. Save it on rank 0 and load it on every rank. What remains is dealt out
    afresh, and ``tail`` applies to its last round as in ``DistributedSampler``. ``dataset`` may be a sample count.
    Memory and the time to resume do not depend on that count.
    """

    _KIND = "ElasticSampler"

    def _members(self, dataset: Any) -> dict[str, Any]:
        is_count = isinstance(dataset, numbers.Number)
        return {"dataset": range(integer("dataset", dataset, 0, INT64_MAX)) if is_count else dataset}

    def _share(self, start: int) -> Share:
        remaining = share_of(self._sizes[0] - start, self.num_replicas, self.rank, self.tail)
        return Share(self._sizes[0], start + self.rank, self.num_replicas, remaining)

    def _settings(self) -> dict[str, Any]:
        return {"size": self._sizes[0]}

    def _position_after(self, start: int, consumed: int) -> int:
        return min(start + consumed * self.num_replicas, self._sizes[0])

    def _last_position(self) -> int:
        require_a_full_round(self._sizes[0], self.num_replicas, self.tail)
        return self._sizes[0]


class MixedBatchDistributedSampler(Dealer, torch.utils.data.DistributedSampler[int]):  # type: ignore[override]
    """Split the ranks among ``datasets`` by ``sample_ratio``, so that every global batch mixes them in that ratio.

    Ratios of 0.25 and 0.75 on eight ranks give ranks 0-1 the first dataset and ranks 2-7 the second; see
    ``group_sizes`` for the split after rounding. Each group shards its own dataset. Indices are offsets into
    ``ConcatDataset(datasets)``. The epoch ends, on all ranks, when the first dataset runs out; ``tail`` says whether
    that dataset's last round is padded or dropped. Ranks agree on the seed as in ``DistributedSampler``.
    """

    _KIND = "MixedBatchDistributedSampler"

    def __init__(
        self,
        datasets: Iterable[Sized] | ConcatDataset[Any],
        sample_ratio: Iterable[float],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        *,
        tail: Literal["pad", "drop"] = "pad",
    ) -> None:
        given: Iterable[Any] = datasets.datasets if isinstance(datasets, ConcatDataset) else datasets
        require_iterable("datasets", given)
        members = list(given)
        self._ratios = _checked_ratios(sample_ratio, len(members))
        require_choice("tail", tail, ("pad", "drop"))
        super().__init__(members, num_replicas, rank, shuffle, seed, tail=tail)
        self._settle()

    def _members(self, dataset: Any) -> dict[str, Any]:
        return {f"datasets[{number}]": member for number, member in enumerate(dataset)}

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return _split_ranks(self._ratios, self.num_replicas)

    def _last_position(self) -> int:
        tail = self.tail
        steps = [share_of(size, ranks, 0, tail) for size, ranks in zip(self._sizes, self.group_sizes, strict=True)]
        if 0 in steps:
            short = steps.index(0)
            raise ValueError(
                f"datasets[{short}] has {self._sizes[short]} samples, too few for its {self.group_sizes[short]} "
                f"ranks with tail={tail!r}, so the epoch would be empty"
            )
        return min(steps)

    def _settings(self) -> dict[str, Any]:
        return {"sizes": list(self._sizes), "group_sizes": list(self.group_sizes), "tail": self.tail}


def _checked_ratios(sample_ratio: Iterable[float], count: int) -> list[float]:
    require_iterable("sample_ratio", sample_ratio)
    given = list(sample_ratio)
    if len(given) != count:
        raise ValueError(mismatch("sample_ratio", given, f"one ratio for each of the {count} datasets"))
    if not all(isinstance(ratio, numbers.Real) and float(ratio) > 0 for ratio in given):
        raise ValueError(mismatch("sample_ratio", given, "positive numbers"))
    total = math.fsum(given)
    # The tolerance admits ratios that were rounded to float32.
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise ValueError(mismatch("sample_ratio", given, f"ratios that add up to 1, not {total:g}"))
    return [float(ratio) / total for ratio in given]


def _split_ranks(ratios: list[float], num_replicas: int) -> tuple[int, ...]:
    """Round down, then give the spare ranks to the largest remainders; on a tie, to the smallest group."""
    # Rounding keeps float error from turning a quota of 3 into 2.999... or from breaking a tie.
    quotas = [round(ratio * num_replicas, 6) for ratio in ratios]
    sizes = [math.floor(quota) for quota in quotas]
    by_claim = sorted(range(len(sizes)), key=lambda group: (round(sizes[group] - quotas[group], 6), sizes[group]))
    for group in by_claim[: num_replicas - sum(sizes)]:
        sizes[group] += 1
    if 0 in sizes:
        raise ValueError(
            f"sample_ratio={[round(ratio, 6) for ratio in ratios]} splits num_replicas={num_replicas} into {sizes}, "
            f"which leaves datasets[{sizes.index(0)}] with no rank; use more ranks or raise its ratio"
        )
    return tuple(sizes)
