"""One run's events, arranged by epoch and rank."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import (
    Batch,
    Built,
    EpochEnd,
    EpochStart,
    Event,
    Failure,
    Fetch,
    Finished,
    Hang,
    Loader,
    Sample,
    SectionVisit,
    Sweep,
    Yielded,
)

E = TypeVar("E", bound=Event)


class Delivery(NamedTuple):
    """One sample that reached the training loop."""

    epoch: int
    rank: int
    worker: int | None
    batch: int
    sample: Sample


@dataclass
class Pass:
    """What one rank did in one epoch."""

    rank: int
    epoch: int
    batches: list[Batch] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)  # the delivered ones, in the order of delivery
    direct: bool = True  # `fetches[i]` is `batches[i]`; otherwise the user's code changed the batches in between
    declared: int | None = None
    ended: bool = False
    truncated: bool = False  # the epoch is longer than `batches`
    read_to_end: bool = False
    skimmed: Sequence[int] = ()  # a digest of each later batch that was read
    steps: int | None = None  # the batches in the whole epoch, where that is known
    sweeps: list[Sweep] = field(default_factory=list)  # all the ids of a long epoch, for the rank or for each reader

    def deliveries(self) -> Iterator[Delivery]:
        for number, fetch in enumerate(self.fetches):
            for sample in fetch.samples:
                yield Delivery(self.epoch, self.rank, fetch.worker, number, sample)


@dataclass(eq=False, repr=False)
class Trace:
    """The record of one run."""

    scenario: Scenario
    events: list[Event]  # in the order of time
    seconds: float = 0.0
    output: str = ""  # the end of what its processes printed
    groups: Sequence[int] = ()  # each rank's group of replicas; by default each is alone
    subject: str = ""  # tells apart the pipelines of one report
    findings: dict[str, str] = field(default_factory=dict)  # those that it shows, each "error", "warning" or "allowed"

    def __post_init__(self) -> None:
        self.groups = self.groups or range(self.scenario.ranks)

    def __repr__(self) -> str:
        return f"<Trace of {self.scenario}: {len(self.events)} events>"

    def of(self, kind: type[E]) -> list[E]:
        """Return the events of one kind."""
        return self._by_kind.get(kind, [])  # type: ignore[return-value]

    @cached_property
    def _by_kind(self) -> dict[type[Event], list[Event]]:
        found: dict[type[Event], list[Event]] = {}
        for event in self.events:
            found.setdefault(type(event), []).append(event)
        return found

    @property
    def completed(self) -> bool:
        return bool(self.of(Finished)) and not self.of(Failure) and not self.of(Hang)

    @property
    def truncated(self) -> bool:
        return any(end.truncated for end in self.of(EpochEnd))

    @property
    def built(self) -> Built:
        return next(iter(self.of(Built)), Built("loop"))

    @property
    def sections(self) -> list[SectionVisit]:
        """Every visit to a marked section, in the order of entry."""
        return sorted(self.of(SectionVisit), key=lambda visit: visit.entered)

    @property
    def samples(self) -> list[Delivery]:
        """Every delivered sample that a DataLoader fetched, by epoch and rank."""
        return [delivery for passes in self.epochs for each in passes for delivery in each.deliveries()]

    @property
    def workers(self) -> int | None:
        """The worker count that the loaders really had, or None if there was no DataLoader."""
        return max((loader.workers for loader in self.of(Loader)), default=None)

    @property
    def start(self) -> str | None:
        """The start method that the workers really had, or None if there were none."""
        return next((loader.start for loader in self.of(Loader) if loader.workers), None)

    def epoch_of(self, event: Event) -> int:
        """Return the epoch that the event's rank was in at the time."""
        starts = self._starts.get(event.rank, [])
        passed = bisect_right(starts, event.time, key=lambda start: start.time)
        return starts[passed - 1].epoch if passed else 0

    @cached_property
    def _starts(self) -> dict[int, list[EpochStart]]:
        found: dict[int, list[EpochStart]] = {}
        for start in self.of(EpochStart):
            found.setdefault(start.rank, []).append(start)
        return found

    @cached_property
    def epochs(self) -> list[list[Pass]]:
        """The passes, as `epochs[epoch][rank]`."""
        starts = self.of(EpochStart)
        ranks = max([self.scenario.ranks, *(start.rank + 1 for start in starts)])
        count = max((start.epoch + 1 for start in starts), default=0)
        table = [[Pass(rank, epoch) for rank in range(ranks)] for epoch in range(count)]
        for start in starts:
            table[start.epoch][start.rank].declared = start.declared
        for end in self.of(EpochEnd):
            each = table[end.epoch][end.rank]
            each.ended, each.truncated, each.read_to_end = True, end.truncated, end.read_to_end
            each.skimmed, each.steps = end.skimmed, end.steps
        for sweep in sorted(self.of(Sweep), key=lambda sweep: (bool(sweep.reader), sweep.worker or 0)):
            each = table[self.epoch_of(sweep)][sweep.rank]
            # What readers fetched is what was delivered only if the pass got to its end.
            is_whole = not sweep.reader or (each.read_to_end and all(other.reader for other in each.sweeps))
            each.sweeps += [sweep] * (each.truncated and is_whole)
        for batch in self.of(Batch):
            table[batch.epoch][batch.rank].batches.append(batch)
        for each in (passes := [each for passes in table for each in passes]):
            each.steps = len(each.batches) if each.ended and not each.truncated else each.steps
        self._link_fetches(passes)
        return table

    def _link_fetches(self, passes: list[Pass]) -> None:
        """Match batches to fetches by content, which works whatever lies between the loader and the loop."""
        yielded = defaultdict(list)
        for event in self.of(Yielded):
            yielded[event.rank, self.epoch_of(event)].append(event.digest)
        waiting: dict[tuple[int, str], deque[Fetch]] = defaultdict(deque)
        # Workers deliver in turn, which settles the order among batches of equal content.
        for fetch in sorted(self.of(Fetch), key=lambda fetch: (self.epoch_of(fetch), fetch.number, fetch.worker or 0)):
            waiting[fetch.rank, fetch.digest].append(fetch)

        def take(each: Pass, digests: Iterable[str]) -> Iterator[Fetch]:
            for digest in digests:
                queue = waiting[each.rank, digest]
                while len(queue) > 1 and self.epoch_of(queue[0]) < each.epoch == self.epoch_of(queue[-1]):
                    queue.popleft()  # prefetched in an earlier epoch and never delivered
                if queue:
                    # The last one stays, since a wrapper may deliver a batch again.
                    yield queue.popleft() if len(queue) > 1 else queue[0]

        for each in passes:
            digests = [batch.digest for batch in each.batches]
            each.direct = all(waiting[each.rank, digest] for digest in digests)
            each.fetches = list(take(each, digests if each.direct else yielded[each.rank, each.epoch]))
