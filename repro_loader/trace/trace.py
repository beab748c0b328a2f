"""One run's events, arranged by epoch and rank."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from repro_loader.scenario.layout import Layout
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import (
    Batch,
    Built,
    DeviceUse,
    EpochEnd,
    EpochStart,
    Event,
    Failure,
    Fetch,
    Finished,
    Footprint,
    Hang,
    Imports,
    Loader,
    LockWait,
    NoSuchDevice,
    Placed,
    ProbeFailed,
    Sample,
    Sandboxed,
    Saved,
    SectionVisit,
    WriteRefused,
    Yielded,
)
from repro_loader.trace.passes import Pass, arrange

E = TypeVar("E", bound=Event)

# These concern a script's whole run, even where they happen within a pass of one loader.
_OF_THE_RUN = (
    Failure,
    Imports,
    ProbeFailed,
    SectionVisit,
    LockWait,
    DeviceUse,
    NoSuchDevice,
    Saved,
    Footprint,
    WriteRefused,
)


class Delivery(NamedTuple):
    """One sample that reached the training loop."""

    epoch: int
    rank: int
    worker: int | None
    batch: int
    sample: Sample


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
        self.layout = Layout.of(self.scenario, self.groups)
        self._of_passes = [event for event in self.events if event.pass_id and not isinstance(event, _OF_THE_RUN)]
        if self._of_passes:
            self.events = [event for event in self.events if not event.pass_id or isinstance(event, _OF_THE_RUN)]
        self._starts: dict[int, list[EpochStart]] = {}
        for event in self.events:
            if isinstance(event, EpochStart):
                self._starts.setdefault(event.rank, []).append(event)
        self.epochs = arrange(self.events, self.scenario.ranks, self.epoch_of)  # as `epochs[epoch][rank]`
        # The passes now hold what these said, in far less memory.
        self.events = [event for event in self.events if not _is_only_for_passes(event)]
        if self.built.single_use:
            self.epochs[1:] = [passes for passes in self.epochs[1:] if any(each.read for each in passes)]

    def __repr__(self) -> str:
        return f"<Trace of {self.scenario}: {len(self.events)} events>"

    def take_events_of_passes(self) -> list[Event]:
        """Hand over what a script's loaders recorded. It means something only once it is split into streams."""
        taken, self._of_passes = self._of_passes, []
        return taken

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
    def is_unprotected(self) -> bool:
        """Whether the user's files were to stay as they were, and the system could not enforce that."""
        return any(each.way == "unenforced" for each in self.of(Sandboxed))

    @property
    def truncated(self) -> bool:
        """Whether some epoch was not read to its end."""
        return any(end.truncated for end in self.of(EpochEnd))

    @property
    def hang_may_be_ours(self) -> bool:
        """Whether it hung after the harness had departed from a plain run in a way that the pipeline can notice."""
        ranks_cut_short = {end.rank for end in self.of(EpochEnd) if end.truncated}
        left_others = self.built.kind == "loop" and 0 < len(ranks_cut_short) < self.scenario.ranks
        return bool(self.of(Hang)) and (self.scenario.experiment not in (None, "scout") or left_others)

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
        return [
            Delivery(each.epoch, each.rank, fetch.worker, number, sample)
            for each in self.passes
            for number, fetch in enumerate(each.fetches)
            for sample in fetch.samples
        ]

    @property
    def passes(self) -> list[Pass]:
        return [each for passes in self.epochs for each in passes]

    @property
    def is_distributed(self) -> bool:
        return self.layout.data_ranks > 1

    def data_passes(self, epoch: int) -> list[Pass]:
        """Return an epoch's passes, one for each group of replicas."""
        return [self.epochs[epoch][rank] for rank in self.layout.first_ranks]

    def loaders_in(self, epoch: int) -> list[Loader]:
        """Return the loaders that began in an epoch, or else the earlier ones, which may still be going on."""
        began = {rank: starts[0].time for rank, starts in self._starts.items()}
        own = [each for each in self.of(Loader) if each.time > began.get(each.rank, 0) and self.epoch_of(each) == epoch]
        return own or self.of(Loader)

    def node_of(self, event: Event) -> str:
        return self._nodes.get(event.rank, "")

    @cached_property
    def _nodes(self) -> dict[int, str]:
        return {placed.rank: placed.node for placed in self.of(Placed)}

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


def _is_only_for_passes(event: Event) -> bool:
    return isinstance(event, Yielded) or (isinstance(event, (Batch, Fetch)) and not event.detailed)
