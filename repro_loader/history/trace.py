"""One run's events, arranged by epoch and rank."""

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from repro_loader.history.events import (
    Batch,
    Built,
    Draw,
    EpochEnd,
    EpochStart,
    Event,
    Failure,
    Fetch,
    Finished,
    Hang,
    Loader,
    PassCut,
    Placed,
    Restarted,
    RunEvent,
    Sample,
    Sandboxed,
    ScriptEnded,
    SectionVisit,
    Yielded,
)
from repro_loader.history.groups import groups_in
from repro_loader.history.passes import Pass, arrange
from repro_loader.history.storage import History
from repro_loader.settings.layout import Layout
from repro_loader.settings.scenario import Scenario

E = TypeVar("E", bound=Event)


class Delivery(NamedTuple):
    """One sample that reached the training loop."""

    epoch: int
    rank: int
    worker: int | None
    batch: int
    sample: Sample


class Trace:
    """The history of one run, arranged by epoch and rank."""

    def __init__(self, history: History) -> None:
        self.scenario, self.seconds, self.output = history.scenario, history.seconds, history.output
        self.layout = Layout.of(self.scenario, _groups_of(history))
        self.subject = ""  # tells apart the pipelines of one report
        self.findings: dict[str, str] = {}  # those that it shows, each "error", "warning" or "allowed"
        self._of_passes = [event for event in history.events if _is_of_a_pass(event)]
        events = [event for event in history.events if not _is_of_a_pass(event)]
        self._starts: dict[int, list[EpochStart]] = {}
        for event in events:
            if isinstance(event, EpochStart):
                self._starts.setdefault(event.rank, []).append(event)
        self.epochs = arrange(events, self.scenario.ranks, self.epoch_of)  # as `epochs[epoch][rank]`
        # The passes now hold what the others said, in far less memory.
        self._keep(event for event in events if not _is_only_for_passes(event))
        if self.built.single_use:
            self.epochs[1:] = [passes for passes in self.epochs[1:] if any(each.read for each in passes)]

    def _keep(self, events: Iterable[Event]) -> None:
        self.events = list(events)
        self._by_kind: dict[type[Event], list[Event]] = {}
        for event in self.events:
            self._by_kind.setdefault(type(event), []).append(event)

    def with_events(self, events: list[Event]) -> Trace:
        """Return the trace of the same run that has these events alone."""
        return Trace(History(self.scenario, events, self.seconds, self.output, self.layout.groups))

    def named(self, scenario: Scenario) -> Trace:
        """Return the same trace, to stand for a run of another scenario."""
        twin = copy.copy(self)
        twin.scenario = scenario
        return twin

    @cached_property
    def by_loader(self) -> list[Trace]:
        """Where each batch joins those of several loaders, the run as each of them saw it."""
        counts = {len(each.by_loader) for each in self.passes if each.read}
        return [self._of_loader(number) for number in range(counts.pop() if len(counts) == 1 else 0)]

    def _of_loader(self, number: int) -> Trace:
        twin = copy.copy(self)
        twin.by_loader = []
        twin.epochs = [[each.by_loader[number] if each.read else each for each in passes] for passes in self.epochs]
        own = {(each.rank, each.dataset) for each in twin.passes}
        twin._keep(each for each in self.events if not isinstance(each, Loader) or (each.rank, each.dataset) in own)
        return twin

    def __repr__(self) -> str:
        return f"<Trace of {self.scenario}: {len(self.events)} events>"

    def take_events_of_passes(self) -> list[Event]:
        """Hand over what a script's loaders recorded. It means something only once it is split into streams."""
        taken, self._of_passes = self._of_passes, []
        return taken

    def of(self, kind: type[E]) -> list[E]:
        """Return the events of one kind."""
        return self._by_kind.get(kind, [])  # type: ignore[return-value]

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
    def stops_by_itself(self) -> bool:
        """Whether it is a script that left its epochs early, so that its training gets no more than was read."""
        was_cut = not self.of(ScriptEnded) if self.built.endless else self.of(PassCut)
        return self.built.kind == "script" and self.truncated and not was_cut

    @property
    def is_endless(self) -> bool:
        """Whether its code shows that an epoch has no end, as opposed to one that was not reached."""
        return self.built.endless or any(loader.endless for loader in self.of(Loader))

    @property
    def has_batches(self) -> bool:
        return any(each.read or (each.listed and each.listed.rows.count) for each in self.passes)

    @property
    def hang_may_be_ours(self) -> bool:
        """Whether it hung after the harness had departed from a plain run in a way that the pipeline can notice."""
        ranks_cut_short = {end.rank for end in self.of(EpochEnd) if end.truncated}
        left_others = self.built.kind == "loop" and 0 < len(ranks_cut_short) < self.scenario.ranks
        return bool(self.of(Hang)) and (self.scenario.is_experiment or left_others)

    @property
    def built(self) -> Built:
        return next(iter(self.of(Built)), Built("loop"))

    @property
    def draws(self) -> list[Draw]:
        """Those that were made within fetches."""
        return [draw for fetch in self.of(Fetch) for draw in fetch.draws]

    @property
    def restart_time(self) -> float:
        return min((event.time for event in self.of(Restarted)), default=math.inf)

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
        return next((placed.node for placed in reversed(self.of(Placed)) if placed.rank == event.rank), "")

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


def _groups_of(history: History) -> Sequence[int]:
    """Groups that the user has declared go before those that a script shows."""
    are_declared = len(set(history.groups)) < len(history.groups)
    return history.groups if are_declared else groups_in(history.events, history.scenario.ranks) or history.groups


def _is_of_a_pass(event: Event) -> bool:
    return bool(event.pass_id) and not isinstance(event, RunEvent)


def _is_only_for_passes(event: Event) -> bool:
    return isinstance(event, Yielded) or (isinstance(event, (Batch, Fetch)) and not event.detailed)
