"""The table of one epoch: a row for each delivered sample, with who delivered it and when.

Short, long and virtual runs all give this same table. They differ only in its extent: whether it is `complete`, and
whether its rows have contents or only the indices that a sampler listed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from repro_loader.history.events import Loader, reader_name
from repro_loader.history.passes import IN_THE_RANK, Pass, Share, View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import Column, Rows, concatenated

_NOTHING = Share(Rows(0), np.empty(0, np.uint8))


class Reader(NamedTuple):
    rank: int
    worker: int | None

    def __str__(self) -> str:
        return reader_name(self.rank, self.worker)


@dataclass
class Table:
    passes: Sequence[Pass]
    shares: list[Share]  # one for each pass; their rows follow one another
    loaders: list[Loader]

    @classmethod
    def of(cls, trace: Trace, epoch: int, view: View, *, listed: bool = False, passes: Sequence[Pass] = ()) -> Table:
        """With `listed`, a sampler's list of a whole epoch takes the place of the part that was read.

        By default the table holds one rank of each group of replicas.
        """
        passes = passes or trace.data_passes(epoch)
        shares = [(listed and each.listed_in(view)) or each.shares.get(view, _NOTHING) for each in passes]
        return cls(passes, shares, trace.loaders_in(epoch))

    def __len__(self) -> int:
        return sum(share.rows.count for share in self.shares)

    @cached_property
    def rows(self) -> Rows:
        return Rows.joined(share.rows for share in self.shares)

    @property
    def complete(self) -> bool:
        return all(each.whole or share is each.listed for each, share in zip(self.passes, self.shares, strict=True))

    @property
    def is_listed(self) -> bool:
        return any(share is each.listed for each, share in zip(self.passes, self.shares, strict=True))

    @property
    def stream_workers(self) -> int:
        """How many workers split each rank's stream between them. Where a sampler decides, they do not."""
        return max((loader.workers for loader in self.loaders if loader.stream), default=0)

    @property
    def datasets(self) -> int:
        """The most datasets that one rank reads."""
        pairs = {(loader.rank, loader.dataset) for loader in self.loaders}
        return max(Counter(rank for rank, _ in pairs).values(), default=1)

    @cached_property
    def batch(self) -> int:
        return max(1, *(int(share.sizes.max(initial=1)) for share in self.shares))

    @property
    def drop_last(self) -> bool:
        return any(loader.drop_last for loader in self.loaders)

    @property
    def may_have_dropped(self) -> bool:
        """Without a DataLoader to say so, only the lack of a partial batch shows that one may have been dropped."""
        if self.loaders:
            return self.drop_last
        return self.batch > 1 and all((share.sizes == self.batch).all() for share in self.shares)

    @property
    def tail(self) -> int:
        """One batch for each reader. Padding or dropping to even them out touches fewer samples than this."""
        dropped = [loader.batch_size or 1 for loader in self.loaders if loader.drop_last and not len(self)]
        return len(self.passes) * max(1, self.stream_workers) * max([self.batch, *dropped]) * self.datasets

    @cached_property
    def _starts(self) -> Column:
        return np.cumsum([0, *(share.rows.count for share in self.shares)])

    def by_rank(self) -> dict[Reader, Column]:
        """Return the numbers of each rank's rows."""
        spans = zip(self.passes, self._starts, self._starts[1:], strict=False)
        return {Reader(each.rank, None): np.arange(first, end, dtype=np.int32) for each, first, end in spans}

    def by_worker(self) -> dict[Reader, Column]:
        found = {}
        for (reader, rows), share in zip(self.by_rank().items(), self.shares, strict=True):
            if share.workers is None or (share.workers == IN_THE_RANK).all():
                found[reader] = rows
                continue
            workers = np.repeat(share.workers, share.sizes.astype(np.intp))
            for worker in np.unique(workers).tolist():
                found[Reader(reader.rank, None if worker == IN_THE_RANK else worker)] = rows[workers == worker]
        return found

    def by_reader(self) -> dict[Reader, Column]:
        """Return the rows of each process that decides for itself which samples it loads."""
        return self.by_worker() if self.stream_workers else self.by_rank()

    def steps(self) -> Column:
        """Return the number of each row's batch."""
        return concatenated(
            np.repeat(each.first_step + np.arange(len(share.sizes)), share.sizes.astype(np.intp))
            for each, share in zip(self.passes, self.shares, strict=True)
        )

    def origin(self, row: int) -> str:
        """Say who delivered a row, and in which batch."""
        number = int(np.searchsorted(self._starts, row, side="right")) - 1
        share = self.shares[number]
        step = int(np.searchsorted(np.cumsum(share.sizes), row - self._starts[number], side="right"))
        worker = None if share.workers is None or share.workers[step] == IN_THE_RANK else int(share.workers[step])
        return f"{reader_name(self.passes[number].rank, worker)} (batch {step})"
