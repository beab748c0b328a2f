"""Split the trace of a script into one for each stream: a loader at one place of use, whose passes are its epochs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from repro_loader.history.events import (
    EVALUATED_INPUTS,
    MODEL_INPUTS,
    Batch,
    Built,
    Contents,
    DataParallel,
    EpochEnd,
    EpochStart,
    Event,
    Listed,
    PassInherits,
    PassOf,
    Step,
)
from repro_loader.history.trace import Trace

TRAIN = "train"


@dataclass(eq=False)
class Stream:
    role: str  # train, validation, test or evaluation
    name: str  # the role, with a number if several have it
    first: PassOf
    sampler_site: str = ""  # it may have a sampler only on several ranks
    keys: set[str] = field(default_factory=set)  # a script may build or iterate it on other lines with other counts

    @property
    def has_loader(self) -> bool:
        return self.first.stream not in (MODEL_INPUTS, EVALUATED_INPUTS)

    @property
    def in_brief(self) -> str:
        return f"the {self.name} {'loader' if self.has_loader else 'inputs'} at {self.first.built or self.first.used}"

    def __str__(self) -> str:
        if not self.has_loader:
            verb = "called" if self.role == TRAIN else "evaluated"
            return f"the inputs of the model that is {verb} at {self.first.used}"
        built = f", built at {self.first.built}" if self.first.built else ""
        used = f" and iterated at {self.first.used}" if built and self.first.used != self.first.built else ""
        return f"the {self.name} loader{built}{used}"


class Streams:
    """Recognises the streams of one script from run to run."""

    def __init__(self) -> None:
        self.known: list[Stream] = []

    def split(self, trace: Trace) -> dict[Stream, Trace]:
        events = _by_pass(trace.take_events_of_passes())
        passes = sorted(
            (event for each in events.values() for event in each if isinstance(event, PassOf)),
            key=lambda each: (each.rank, each.time),
        )
        steps = {each.stream: step for each in passes for step in events[each.pass_id] if isinstance(step, Step)}
        trained = {key for key, step in steps.items() if step.backward}
        if trained - {MODEL_INPUTS}:  # The model was only tried out before a loader fed it.
            passes = [each for each in passes if each.stream != MODEL_INPUTS]
        found: dict[Stream, list[Event]] = defaultdict(list)
        epochs: Counter[tuple[Stream, int]] = Counter()
        _place_evaluations(passes, events, trained)
        for each in passes:
            keys_of_rank = {other.stream for other in passes if other.pid == each.pid}
            # Nothing is left to train on in an epoch that was saved at its last batch.
            may_train = each.stream in trained or not any(isinstance(event, Batch) for event in events[each.pass_id])
            stream = self._resumed_by(each) if each.time > trace.restart_time and may_train else None
            stream = stream or self._recognise(each, keys_of_rank, trained)
            stream.sampler_site = stream.sampler_site or each.sampler_site
            found[stream] += _numbered(events[each.pass_id], epochs[stream, each.rank])
            epochs[stream, each.rank] += 1
        return {stream: _trace_of(stream, own, trace) for stream, own in found.items()}

    def _resumed_by(self, each: PassOf) -> Stream | None:
        """A script may build or read the epoch that it restarts in on lines that no unbroken run has reached."""
        if any(each.stream in stream.keys for stream in self.known):
            return None
        training = [stream for stream in self.known if stream.role == TRAIN]
        candidates = [stream for stream in training if stream.first.loader == each.loader] or training
        return candidates[0] if len(candidates) == 1 else None

    def _recognise(self, each: PassOf, keys_of_rank: set[str], trained: set[str]) -> Stream:
        if known := next((stream for stream in self.known if each.stream in stream.keys), None):
            return known
        role = _role(each, trained)
        alike = [stream for stream in self.known if stream.role == role]
        if not (known := next((stream for stream in alike if not stream.keys & keys_of_rank), None)):
            self.known.append(known := Stream(role, f"{role} {len(alike) + 1}" if alike else role, each))
        known.keys.add(each.stream)
        return known


def _place_evaluations(passes: list[PassOf], events: dict[int, list[Event]], trained: set[str]) -> None:
    training = [event for each in passes if each.stream in trained for event in events[each.pass_id]]
    batches = sorted((event.rank, event.time) for event in training if isinstance(event, Batch))
    for each in passes:
        if each.stream not in trained:
            each.trained_before = bisect_left(batches, (each.rank, each.time)) - bisect_left(batches, (each.rank, 0))


def _role(each: PassOf, trained: set[str]) -> str:
    if each.stream in trained:
        return TRAIN
    if each.purpose in ("validation", "test"):
        return each.purpose
    return "evaluation" if trained else TRAIN


def _by_pass(events: list[Event]) -> dict[int, list[Event]]:
    heirs = defaultdict(list)
    for event in events:
        if isinstance(event, PassInherits):
            heirs[event.source].append(event)
    found = defaultdict(list)
    for event in events:
        later = heirs.get(event.pass_id, [])
        number = bisect_right(later, event.time, key=lambda heir: heir.since)
        is_inside_a_wrapper = bool(later) and later[0].since == 0
        if not number or (event.worker is None and not is_inside_a_wrapper):
            found[event.pass_id].append(event)
        elif not isinstance(event, EpochStart):  # The wrapper's pass has a start of its own.
            found[later[number - 1].pass_id].append(event)
    return found


def _numbered(events: list[Event], epoch: int) -> list[Event]:
    for event in events:
        event.pass_id = 0
        if isinstance(event, (EpochStart, EpochEnd, Batch, Listed, Contents)):
            event.epoch = epoch
    return events


def _trace_of(stream: Stream, own: list[Event], run: Trace) -> Trace:
    # Only training data must differ between the replicas of a model.
    shared = [event for event in run.events if stream.role == TRAIN or not isinstance(event, DataParallel)]
    if not stream.has_loader:  # It has no epochs, and goes on for as many steps as the script is told to take.
        shared = [replace(event, endless=True) if isinstance(event, Built) else event for event in shared]
    own = _without_skipped_batches(sorted(own, key=lambda event: event.time), run.scenario.ranks)
    events = sorted([*shared, *own], key=lambda event: event.time)
    return run.with_events(events)


def _without_skipped_batches(events: list[Event], ranks: int) -> list[Event]:
    """A loop may deal out a loader's batches by itself, each rank training on every `ranks`th and skipping the rest."""
    skipped: set[int] = set()
    for rank in range(ranks if ranks > 1 else 0):
        own = [each for each in events if each.rank == rank and isinstance(each, (Batch, Step))]
        batches = [(each, after) for each, after in zip(own, [*own[1:], None], strict=False) if isinstance(each, Batch)]
        idle = [each for each, after in batches if not isinstance(after, Step)]
        steps = sum(isinstance(each, Step) for each in own)
        first_epoch = [isinstance(after, Step) for each, after in batches if each.epoch == 0]
        is_dealt = first_epoch == [number % ranks == rank for number in range(len(first_epoch))]
        if not is_dealt or len(first_epoch) <= ranks or steps != len(batches) - len(idle):
            return events
        skipped.update(map(id, idle))
    for event in events if skipped else ():
        if isinstance(event, EpochStart):
            event.declared = None
    return [event for event in events if id(event) not in skipped]
