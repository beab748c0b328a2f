"""Arrange a run's events into passes: what one rank received in one epoch."""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

import numpy as np

from repro_loader.history.events import Batch, EpochEnd, EpochStart, Event, Fetch, Listed, Loader, Yielded
from repro_loader.history.values.rows import INDEX, KEY, Column, Rows, column_of, concatenated
from repro_loader.history.values.text import Text

IN_THE_RANK = -1  # in place of a worker's number


class View(enum.Enum):
    """A way to see the samples of a pass."""

    KEYS = "keys"  # the ids that `key` gives, or a sampler's items
    ROWS = "rows"  # of the batches that the loop received
    COLUMNS = "columns"  # of the same, where time may be the first axis
    BATCHES = "batches"  # each taken as one sample
    FETCHED = "fetched"  # the samples that a DataLoader loaded for those batches


@dataclass
class Share:
    """The samples of a pass, in the order of delivery."""

    rows: Rows
    sizes: Column  # how many of the rows each batch has
    workers: Column | None = None  # who loaded each batch, where that is known


@dataclass
class Pass:
    rank: int
    epoch: int
    batches: list[Batch] = field(default_factory=list)  # those that were watched in detail
    fetches: list[Fetch] = field(default_factory=list)  # the same, of the delivered ones, in the order of delivery
    shares: dict[View, Share] = field(default_factory=dict)  # for all that was read
    listed: Share | None = None  # the indices of the whole epoch, where it was too long to read
    text: list[Text] = field(default_factory=list)  # of each batch, as far as it was recorded
    text_field: str = ""
    labels: list[str] = field(default_factory=list)  # of each sample, where a mixture is declared
    direct: bool = True  # each batch is what one fetch made; otherwise the user's code changed them in between
    read: int = 0  # batches
    first_step: int = 0  # above 0 in a rank that a resume has added
    volume: int = 0  # values in them
    declared: int | None = None
    whole: bool = False  # it was read to its end
    by_loader: list[Pass] = field(default_factory=list)  # where each batch joins those of several loaders
    dataset: int = 0  # in one of those, the loader's

    @property
    def steps(self) -> int | None:
        """The batches in the whole epoch, where that is known."""
        if self.whole:
            return self.read
        return len(self.listed.sizes) if self.listed else None

    def listed_in(self, view: View) -> Share | None:
        """A loader's list holds indices, and that of a sampler alone holds keys."""
        column = KEY if view is View.KEYS else INDEX
        return self.listed if self.listed and column in self.listed.rows.columns else None

    def count(self, view: View) -> int:
        return self.shares[view].rows.count if view in self.shares else 0


def arrange(events: Sequence[Event], ranks: int, epoch_of: Callable[[Event], int]) -> list[list[Pass]]:
    """Return the passes as `[epoch][rank]`."""
    starts = [event for event in events if isinstance(event, EpochStart)]
    ranks = max([ranks, *(start.rank + 1 for start in starts)])
    epochs = max((start.epoch + 1 for start in starts), default=0)
    passes = [[Pass(rank, epoch) for rank in range(ranks)] for epoch in range(epochs)]
    batches: dict[tuple[int, int], list[Batch]] = defaultdict(list)
    yielded: dict[tuple[int, int], list[Yielded]] = defaultdict(list)
    before_the_resume: dict[tuple[int, int], int] = {}
    for event in events:
        if isinstance(event, Batch):
            batches[event.epoch, event.rank].append(event)
        elif isinstance(event, Yielded):
            yielded[epoch_of(event), event.rank].append(event)
        elif isinstance(event, EpochStart):
            each, earlier = passes[event.epoch][event.rank], len(batches[event.epoch, event.rank])
            each.declared, each.first_step = event.declared, max(0, event.consumed - earlier)
            before_the_resume[each.epoch, each.rank] = earlier
        elif isinstance(event, EpochEnd):
            passes[event.epoch][event.rank].whole = not event.truncated
        elif isinstance(event, Listed):
            passes[event.epoch][event.rank].listed = Share(event.rows, event.sizes)
    loaders = [event for event in events if isinstance(event, Loader)]
    fetches = _Fetches((event for event in events if isinstance(event, Fetch)), epoch_of)
    for (epoch, rank), received in sorted(item for item in batches.items() if item[1]):
        each, digests = passes[epoch][rank], [batch.digest for batch in received]
        each.direct = fetches.has_all(rank, digests)
        handed_on = [] if each.direct else yielded[epoch, rank]
        taken = list(fetches.take(each, digests if each.direct else [event.digest for event in handed_on]))
        _fill(each, received, taken)
        if each.listed and (count := before_the_resume.get((epoch, rank))):  # A sampler lists only what is left.
            parts = [batch.keys for batch in received] if KEY in each.listed.rows.columns else [f.rows for f in taken]
            read = _share(list(filter(None, parts[:count])), None)
            each.listed = Share(
                Rows.joined([read.rows, each.listed.rows]), concatenated([read.sizes, each.listed.sizes])
            )
        if len(taken) == len(handed_on):
            each.by_loader = _by_loader(each, handed_on, taken, [event for event in loaders if event.rank == rank])
    return passes


def _by_loader(joined: Pass, handed_on: list[Yielded], fetches: list[Fetch], loaders: list[Loader]) -> list[Pass]:
    """Loaders that take turns are joined. Those that follow one another, as one for each file would, are one stream."""
    datasets = [event.dataset for event in handed_on]
    in_order = [dataset for dataset in dict.fromkeys(loader.dataset for loader in loaders) if dataset in datasets]
    if len(in_order) < 2 or sum(one != other for one, other in pairwise(datasets)) < len(in_order):
        return []
    passes = []
    for dataset in in_order:
        own = [fetch for fetch, source in zip(fetches, datasets, strict=True) if source == dataset]
        passes.append(Pass(joined.rank, joined.epoch, whole=joined.whole, dataset=dataset))
        _fill(passes[-1], [Batch(joined.epoch, each.digest, {"": each.digest}) for each in own], own)
    return passes


class _Fetches:
    """Matches batches to fetches by content, which works whatever lies between the loader and the loop."""

    def __init__(self, fetches: Iterable[Fetch], epoch_of: Callable[[Event], int]) -> None:
        self._epoch_of = epoch_of
        self._waiting: dict[tuple[int, str], deque[Fetch]] = defaultdict(deque)
        # Workers deliver in turn, which settles the order among batches of equal content.
        for fetch in sorted(fetches, key=lambda fetch: (epoch_of(fetch), fetch.number, fetch.worker or 0)):
            self._waiting[fetch.rank, fetch.digest].append(fetch)

    def has_all(self, rank: int, digests: Iterable[str]) -> bool:
        return all((rank, digest) in self._waiting for digest in digests)

    def take(self, each: Pass, digests: Iterable[str]) -> Iterator[Fetch]:
        for digest in digests:
            if queue := self._waiting.get((each.rank, digest)):
                while len(queue) > 1 and self._epoch_of(queue[0]) < each.epoch == self._epoch_of(queue[-1]):
                    queue.popleft()  # It was prefetched in an earlier epoch and never delivered.
                # The last one stays, since a wrapper may deliver a batch again.
                yield queue.popleft() if len(queue) > 1 else queue[0]


def _fill(each: Pass, batches: list[Batch], fetches: list[Fetch]) -> None:
    each.batches = [batch for batch in batches if batch.detailed]
    each.fetches = fetches[: len(each.batches)] if each.direct else [fetch for fetch in fetches if fetch.detailed]
    each.text = [
        text for text in takewhile(lambda text: text is not None, (b.text for b in batches)) if text is not None
    ]
    each.text_field, each.labels = batches[0].text_field, [label for batch in batches for label in batch.labels]
    each.read, each.volume = len(batches), sum(batch.volume for batch in batches)
    loaded_by = np.array([IN_THE_RANK if fetch.worker is None else fetch.worker for fetch in fetches], np.int8)
    workers = loaded_by if each.direct else None
    whole_batches = Rows.of([batch.fields for batch in batches], [batch.shown for batch in batches])
    each.shares[View.BATCHES] = Share(whole_batches, np.ones(len(batches), np.uint8), workers)
    if fetches:
        each.shares[View.FETCHED] = _share([fetch.rows for fetch in fetches], loaded_by)
    for view in (View.ROWS, View.COLUMNS, View.KEYS):
        if all(parts := [getattr(batch, view.value) for batch in batches]):
            each.shares[view] = _share(list(filter(None, parts)), workers)


def _share(parts: list[Rows], workers: Column | None) -> Share:
    return Share(Rows.joined(parts).without_padding(), column_of([part.count for part in parts]), workers)
