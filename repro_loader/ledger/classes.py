"""How the samples of a run divide among sources or classes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from repro_loader.history.events import DeclaredMixture
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger.table import Table


@dataclass
class Shares:
    counts: Counter[Hashable]
    # So many neighbouring samples are worth one independent draw, since a source may give several in a row.
    clump: float

    @classmethod
    def of(cls, passes: Sequence[Sequence[Hashable]]) -> Shares:
        """A pass that repeats another adds no evidence."""
        passes = list(dict.fromkeys(map(tuple, passes)))
        counts = Counter(label for each in passes for label in each)
        total = max(1, counts.total())
        changes = sum(one != other for each in passes for one, other in itertools.pairwise(each))
        independent = total * (1 - sum((count / total) ** 2 for count in counts.values()))
        return cls(counts, max(1.0, 2 * independent / max(1, changes) - 1))

    @property
    def draws(self) -> float:
        return self.counts.total() / self.clump

    def share(self, label: Hashable) -> float:
        return self.counts[label] / max(1, self.counts.total())


def members_of(trace: Trace) -> list[list[Hashable]]:
    """Return for each pass which member of a `ConcatDataset` each sample is from, if that is known."""
    found: list[list[Hashable]] = []
    for epoch in range(len(trace.epochs)):
        table = Table.of(trace, epoch, View.FETCHED, listed=True)
        members = table.loaders[0].members if table.loaders else []
        for share in table.shares if members else ():
            if INDEX in share.rows.columns:
                indices, numbers = share.rows.columns[INDEX], np.full(share.rows.count, -1)
                for number, first, end in members:
                    numbers[(first <= indices) & (indices < end)] = number
                found.append(list(map(str, numbers.tolist())))
    return found


def declared_and_observed(trace: Trace) -> tuple[dict[str, float], Shares] | None:
    if not (declared := next(iter(trace.of(DeclaredMixture)), None)):
        return None
    passes = [each.labels for epoch in range(len(trace.epochs)) for each in trace.data_passes(epoch)]
    return declared.shares, Shares.of(members_of(trace) if declared.field is None else passes)
