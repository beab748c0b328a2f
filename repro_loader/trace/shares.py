"""Count the ids of an epoch with millions of samples. Importing this imports NumPy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repro_loader.trace.events import IdCounts

_TOO_MANY_FOR_CHANCE = 4  # ids, for two readers to agree in


@dataclass
class Shares:
    """What the readers of one epoch deliver."""

    ids: dict[str, Any] = field(default_factory=dict)  # an array for each reader, by its name
    steps: list[int] = field(default_factory=list)  # for each rank
    declared: list[int | None] = field(default_factory=list)
    batch: int = 1
    drop_last: bool = False
    size: int | None = None
    members: list[list[int]] = field(default_factory=list)

    def counted(self) -> tuple[Any, Any]:
        """Return the distinct ids in ascending order, and how often each comes."""
        return np.unique(np.concatenate([np.empty(0, np.uint32), *self.ids.values()]), return_counts=True)


def count_ids(ours: Shares, usual: Shares, first: Shares, epoch: int, *, multiset: bool = False) -> IdCounts:
    """`usual` is the smallest scenario's epoch, and `first` its first. In a `multiset`, samples may be equal."""
    known, known_counts = usual.counted()
    values, counts = (known, known_counts) if ours is usual else ours.counted()
    allowed = np.ones_like(counts)
    if multiset and len(known):
        places = np.searchsorted(known, values).clip(max=len(known) - 1)
        allowed = np.where(known[places] == values, known_counts[places], 1)
    delivered, usual_delivered = int(counts.sum()), int(known_counts.sum())
    usual_distinct = usual_delivered if multiset else len(known)
    size = usual_distinct if usual.size is None or len(usual.steps) > 1 else usual.size
    repeats = int((counts - allowed).clip(min=0).sum())
    return IdCounts(
        example=0,
        epoch=epoch,
        steps=ours.steps,
        declared=ours.declared,
        batch=ours.batch,
        drop_last=ours.drop_last,
        readers=len(ours.ids),
        repeats=repeats,
        missing=max(0, size - delivered + repeats),
        smallest_share=min(map(len, ours.ids.values())),
        usual_readers=len(usual.ids),
        usual_size=size,
        usual_delivered=usual_delivered,
        usual_repeats=usual_delivered - usual_distinct,
        usual_missing=max(0, size - usual_distinct),
        usual_own_repeats=usual_delivered > usual_distinct and any(map(_has_repeats, usual.ids.values())),
        usual_new=0 if usual is first else len(absent_from(first.counted()[0], known)),
        same_multiset=np.array_equal(values, known) and np.array_equal(counts, known_counts),
        twins=_twins(ours),
        repeated={
            str(value): [reader for reader, ids in ours.ids.items() if value in ids][:4]
            for value in values[counts > allowed][:3].tolist()
        },
        absent=absent_from(values, known)[:8].tolist(),
        idle_members={
            str(member): delivered * (end - low) / ours.members[-1][2]
            for member, low, end in ours.members
            if not ((low <= values) & (values < end)).any()
        },
    )


def absent_from(known: Any, values: Any) -> Any:
    """Return those of `values` that are not in `known`, which is sorted."""
    return values[known[np.searchsorted(known, values).clip(max=len(known) - 1)] != values] if len(known) else values


def _has_repeats(ids: Any) -> bool:
    ordered = np.sort(ids)
    return bool((ordered[1:] == ordered[:-1]).any())


def _twins(shares: Shares) -> list[str]:
    seen: dict[int, str] = {}
    for reader, ids in shares.ids.items():
        earlier = seen.setdefault(hash(ids.tobytes()), reader)
        if earlier != reader and len(np.unique(ids[:1000])) >= _TOO_MANY_FOR_CHANCE:
            return [earlier, reader]
    return []
