"""Stand between a script and all of its loaders.

Each `iter()` of a loader begins a pass, and every event in it carries the pass's id. At its second `next`, a pass
turns out to be more than a peek. It then becomes the next epoch of a stream: one loader at one place of use. Two passes
have the same place if they share a line that begins or reads them, since a loop may have several. With
`Scenario.steps`, the loop gets only the first batches of a pass and the harness reads the rest, which spares the
training steps.
"""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from repro_loader.history.events import OwnWorkers, PassCut, PassInherits, PassOf
from repro_loader.launch.driving.consumer import Consumer
from repro_loader.launch.driving.listing import MOST_LENGTHS, note_requests
from repro_loader.launch.scripts import frameworks
from repro_loader.launch.scripts.naming import Birth, Names, Place
from repro_loader.launch.targets.pipeline import Pipeline
from repro_loader.patching import Patches
from repro_loader.recording import torch_private
from repro_loader.recording.callsite import callers, is_users
from repro_loader.recording.context import emit, here, in_pass
from repro_loader.recording.loading import loaders
from repro_loader.recording.loading.fetches import is_fetching, note_rank_draws
from repro_loader.recording.randomness.generators import watch
from repro_loader.settings.perturbations import ReadTwice, Scout

_MOST_SIZES = 8  # of one loader; one that grows with each epoch would be a new stream every time
_MOST_IDLE_PASSES = 200  # peeks, and passes beyond the epochs, while nothing trains
_EXTRA_SECONDS = 15  # that a scout waits for loaders which are used only late
_LONGEST_COUNT = 2000  # batches of an evaluation that counts them out
_READ_AHEAD = 2  # batches that a wrapper may hold

_numbers = itertools.count(1)
_thread = threading.local()


def new_pass_id() -> int:
    return os.getpid() << 32 | next(_numbers)


@dataclass(eq=False)
class WatchedStream:
    key: str
    loader: str
    purpose: str
    birth: Birth
    places: set[tuple[str, ...]] = field(default_factory=set)
    passes: int = 0
    trains: bool = False
    is_exhausted: bool = False  # another pass would show nothing that can be judged
    began: float = 0.0  # its latest pass
    delivered: float = 0.0  # its latest batch that was recorded

    @property
    def has_shown_enough(self) -> bool:
        return self.is_exhausted or self.passes >= here.scenario.epochs


class WatchedPass:
    def __init__(self, watcher: Watcher, source: Any) -> None:
        self.id, self._watcher, self._source = new_pass_id(), watcher, weakref.ref(source)
        self.loader, self.birth = watcher.names.of(source)
        self.stream: WatchedStream | None = None
        self.place = Place.of_caller(assigns=False)
        self.places = {self.place.stack}
        self.is_over = self.is_abandoned = self.trains = False
        self.is_watched, self.is_cycled = True, False
        self.began = time.monotonic_ns()
        self._epoch = max((each.passes for each in watcher.streams_of(self.loader)), default=0)
        self._asked = self.given = 0
        self._declared = loaders.declared_length(source)
        self._plain = type(source).__iter__ is DataLoader.__iter__
        self._skimming = False
        self._inner: list[weakref.ref[Any]] = []  # the iterator of each DataLoader in it
        self._reader: int | None = None  # the pass that last read this one
        self._consumer = Consumer(watcher.key)
        self._consumer.keeps_batches = False  # a training step may change its batch in place
        pipeline = Pipeline(source, "loader")
        self._consumer.expect(pipeline)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _thread.current, here.epoch = self, self._epoch
        here.plain_loader, here.skimming = self._plain, self._skimming
        try:
            with in_pass(self.id):
                yield
        except Exception as error:
            if not isinstance(error, StopIteration):
                self._watcher.loader_error = error
            raise
        finally:
            _thread.current, self._skimming = None, here.skimming

    def begin(self, start: Callable[[], Any]) -> Any:
        with self._current():
            self._consumer.prepare_epoch(self._epoch)
            self._consumer.begin_epoch(self._declared)
            iterator = start()
            if here.scenario.workers:  # The sampler has then shuffled already, before the first batch is asked for.
                note_rank_draws()
            return iterator

    def note_inner(self, iterator: Any) -> None:
        if torch_private.is_loader_iterator(iterator):
            self._inner.append(weakref.ref(iterator))
            # Persistent workers go on with the id of the pass that started them.
            if (first := vars(iterator).setdefault("first_pass", self.id)) != self.id:
                emit(PassInherits(first, self.began))

    def note_holders(self, stand_in: _Iterator) -> None:
        """`itertools.cycle` keeps what it has read, and gives that again without asking the loader."""
        # This looks at every object, so it is done once for a loader.
        if self._epoch == 0 and self.given == 1 and not self._watcher.is_through:
            self.is_cycled = any(type(each) is itertools.cycle for each in gc.get_referrers(stand_in))

    def next(self, iterator: Iterator[Any]) -> Any:
        if outer := getattr(_thread, "current", None):  # A wrapper began this pass ahead of its own.
            if self._reader != outer.id:
                emit(PassInherits(self.id, outer.began if self._reader else 0))
                self._reader = outer.id
            return next(iterator)
        if self._watcher.is_through or is_fetching():
            return next(iterator)
        self._asked += 1
        if self._asked <= 2:
            self.place = Place.of_caller(assigns=False)
            self.places.add(self.place.stack)
        if self._asked == 2 or self._declared == 1:
            self._watcher.identify(self)
        self._watcher.before_batch(self)
        try:
            batch = self._next_watched(iterator) if self.is_watched else self._next_unwatched(iterator)
        except StopIteration:
            self.is_over = True
            self._watcher.identify(self)
            raise
        self.given += 1
        self._watcher.after_batch(self)
        return batch

    def _next_unwatched(self, iterator: Iterator[Any]) -> Any:
        if (
            self._watcher.is_through
            or not (here.scenario.steps or self._watcher.extra_passes)
            or self._is_counted_out()
        ):
            return next(iterator)
        if not self.is_over:
            self._cut_short()
        raise StopIteration

    def _next_watched(self, iterator: Iterator[Any]) -> Any:
        is_counted_out = self._is_counted_out()
        if not self._consumer.in_epoch:
            if is_counted_out:
                return next(iterator)
            raise StopIteration
        watch.look(fetching=False)  # What the training step has drawn is not the loader's doing.
        with self._current():
            if here.scenario.steps == self.given:
                self._consumer.restart_clock()  # One training step may take longer than reading all the rest.
            while 0 < here.scenario.steps <= self.given and not is_counted_out:
                self._read(iterator)
                self._watcher.has_cut = True
            return self._read(iterator, may_cut=not is_counted_out)

    def _is_counted_out(self) -> bool:
        """An evaluation may call `next` so many times on a loader with no length, and be ready for no end."""
        if self.trains or self._declared is not None or self.given > _LONGEST_COUNT:
            return False
        frame = next(each for each in callers() if not each.f_code.co_flags & inspect.CO_GENERATOR)
        is_a_call = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return is_users(frame) and is_a_call and "next" in frame.f_code.co_names

    def _read(self, iterator: Iterator[Any], *, may_cut: bool = True) -> Any:
        try:
            batch = next(iterator)
        except StopIteration:
            self._consumer.end_epoch()
            raise
        if self._consumer.full:
            self._truncate()
            if may_cut:
                raise StopIteration
            return batch
        self._consumer.take(batch)
        if self.stream:
            self.stream.delivered = time.monotonic()
        return batch

    def _cut_short(self) -> bool:
        """Return whether the next pass will be as it would have been after a whole one."""
        self._watcher.has_cut = True
        return self._plain or frameworks.finish_pass(self._source())

    def _truncate(self) -> None:
        is_finite = (self._declared or 0) > self._consumer.count
        if here.scenario.extent.sweep and is_finite:
            self._list_the_rest()
        emit(PassCut(self._consumer.count))
        self._consumer.truncated = True
        self._consumer.end_epoch()
        can_restart = self._cut_short() and (is_finite or here.scenario.has(ReadTwice))
        if self.stream and (not can_restart or here.scenario.is_only_compared):
            self.stream.is_exhausted = True

    def _list_the_rest(self) -> None:
        """A wrapper's epoch is that of the one DataLoader in it, if it has handed on batch for batch."""
        iterator = self._inner[0]() if len(self._inner) == 1 else None
        if iterator is not None and 0 <= torch_private.batches_yielded(iterator) - self._consumer.count <= _READ_AHEAD:
            most_steps = MOST_LENGTHS * (self._declared or 0)
            note_requests(self._epoch, iterator, torch_private.dataset_of(iterator), most_steps)

    @property
    def purpose(self) -> str:
        return self.birth.purpose(self.place)

    @property
    def is_evaluation(self) -> bool:
        return self.purpose in ("validation", "test")

    @property
    def has_given_its_length(self) -> bool:
        return self._consumer.count == self._declared

    def end(self) -> None:
        """A loop that counts its steps never sees the end, so a pass that has given `len()` batches is whole."""
        if self._consumer.in_epoch and self.stream and self.is_watched and not getattr(_thread, "current", None):
            self._consumer.truncated = not self.has_given_its_length
            with self._current():
                self._consumer.end_epoch()


class _Iterator:
    """Stands in for a loader's iterator. Only it holds the real one, whose workers end when it is dropped."""

    def __init__(self, iterator: Any, of: WatchedPass) -> None:
        self._real_iterator, self._pass = iterator, of

    def __del__(self) -> None:
        if each := vars(self).get("_pass"):
            each.is_abandoned = each.given > 1  # A script may take one batch from each iterator, and train on that.

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        self._pass.note_holders(self)
        return self._pass.next(self._real_iterator)

    def __len__(self) -> int:
        return len(self._real_iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real_iterator"), name)


class Watcher:
    """Decides which passes are recorded, and when the rank has shown enough."""

    def __init__(self, key: Any, leave: Callable[[], None]) -> None:
        self.key, self._leave = key, leave
        self.names = Names()
        self.is_through = self.has_cut = False
        self.loader_error: BaseException | None = None
        self.extra_passes = 0  # passes beyond the last epoch
        self.before_batch: Callable[[WatchedPass], None] = lambda each: None
        self.after_batch: Callable[[WatchedPass], None] = lambda each: None
        self._streams: list[WatchedStream] = []
        self._latest: dict[str, list[WatchedPass]] = {}  # by loader
        self._idle_passes = 0
        self._give_up_at = 0.0
        self._wrapped: set[type] = set()

    def switch_on(self, patches: Patches) -> None:
        self._patches = patches
        patches.set(loaders, "lists_every_pass", here.scenario.extent.sweep)
        patches.wrap(DistributedSampler, "__init__", self._build_sampler)
        patches.wrap(DataLoader, "__init__", self._build_loader)
        self._watch_passes_of(DataLoader)
        patches.after_import(  # It does not call the constructor of its base class.
            "torchdata.stateful_dataloader",
            lambda it: patches.wrap(it.StatefulDataLoader, "__init__", self._build_loader),
        )

    def streams_of(self, loader: str) -> list[WatchedStream]:
        return [stream for stream in self._streams if stream.loader == loader]

    def passes_under_way(self) -> list[WatchedPass]:
        return [each for passes in self._latest.values() for each in passes if not each.is_over]

    def end_passes(self) -> None:
        for each in itertools.chain.from_iterable(self._latest.values()):
            if each.trains:
                self.identify(each)
            each.end()

    # Hooks

    def _build_sampler(self, original: Any, sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        with suppress(TypeError):  # A subclass may not be hashable.
            self.names.note_sampler(sampler)

    def _build_loader(self, original: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if here.in_rank and not is_fetching():
            holders = [holder for holder in _objects_being_built() if _is_a_wrapper(holder)]
            self.names.note_loader(loader, holders)
            for source in (loader, *holders):
                self._watch_passes_of(type(source))

    def _watch_passes_of(self, kind: type) -> None:
        owner = next(base for base in kind.__mro__ if "__iter__" in vars(base))
        if owner not in self._wrapped:
            self._wrapped.add(owner)
            self._patches.wrap(owner, "__iter__", self._begin_pass)

    def _begin_pass(self, original: Any, source: Any) -> Any:
        is_loader = issubclass(type(source), DataLoader)
        if not here.in_rank or is_fetching() or self.is_through or not (is_loader or self.names.knows(source)):
            return original(source)

        def start() -> Any:
            if is_loader:
                emit(OwnWorkers(vars(source).setdefault("own_workers", source.num_workers)))
                torch_private.override_workers(
                    source, 0 if self._is_done_with(_thread.current) else here.scenario.workers
                )
            iterator = original(source)
            if is_loader:
                _thread.current.note_inner(iterator)
            return iterator

        if getattr(_thread, "current", None):
            return start()
        fresh = WatchedPass(self, source)
        self._make_way_for(fresh)
        return original(source) if self.is_through else _Iterator(fresh.begin(start), fresh)

    def _is_done_with(self, each: WatchedPass) -> bool:
        """On the way to a later stage, starting workers would take most of each epoch's time."""
        streams = self.streams_of(each.loader)
        return bool(self.extra_passes and streams) and all(stream.has_shown_enough for stream in streams)

    def _make_way_for(self, fresh: WatchedPass) -> None:
        earlier = self._latest.get(fresh.loader, [])
        for each in earlier:
            if each.trains:  # The script takes one batch from each iterator.
                self.identify(each)
            if each.has_given_its_length:
                each.end()
        self._latest[fresh.loader] = [*(each for each in earlier if each.stream and not each.is_over), fresh]
        self._idle_passes += 1
        streams = self.streams_of(fresh.loader)
        # This spares the last run of workers and the last step that it would take to identify the pass.
        is_surplus = len(streams) == 1 and streams[0].has_shown_enough and self._is_last_to_finish(streams[0])
        is_idle = self._idle_passes > _MOST_IDLE_PASSES and not any(map(self._leads, self._streams))
        if (is_surplus and not here.scenario.extra_passes) or is_idle:
            self._leave()

    # Streams

    def identify(self, each: WatchedPass) -> None:
        if each.stream or self.is_through:
            return
        if not (stream := next((known for known in self.streams_of(each.loader) if known.places & each.places), None)):
            stream = WatchedStream(
                repr((each.loader, each.place.stack)), each.loader, each.purpose, each.birth, began=time.monotonic()
            )
            self._streams.append(stream)
        stream.places |= each.places
        for earlier in self._latest.get(each.loader, []):
            if earlier.stream is stream:
                earlier.end()
                earlier.is_over = True
        each.stream, stream.trains = stream, stream.trains or each.trains
        alike = [known for known in self._streams if known.birth == stream.birth]
        each.is_watched = not stream.has_shown_enough and stream in alike[:_MOST_SIZES]
        if each.is_watched:
            built, used = (next(iter(place.stack), "") for place in (each.birth.place, each.place))
            with in_pass(each.id):
                emit(
                    PassOf(
                        stream.key, each.loader, each.purpose, built, used, each.birth.sampler_site, self.extra_passes
                    )
                )
        elif self._is_last_to_finish(stream):
            self._take_an_extra_pass()
        stream.passes, stream.began = stream.passes + 1, time.monotonic()

    def _leads(self, stream: WatchedStream) -> bool:
        """Where no gradient has been seen, any stream may be the one that trains."""
        if any(each.trains for each in self._streams):
            return stream.trains
        return stream.purpose in ("train", "")

    def _is_last_to_finish(self, stream: WatchedStream) -> bool:
        """A short loader may be cycled many times within one epoch of a long one."""
        others = [each for each in self._streams if each is not stream and self._leads(each)]
        return self._leads(stream) and not any(each.delivered > stream.began for each in others)

    def _take_an_extra_pass(self) -> None:
        self.extra_passes += 1
        self._give_up_at = self._give_up_at or time.monotonic() + _EXTRA_SECONDS
        is_timed = here.scenario.has(Scout) and here.scenario.ranks == 1 and not here.scenario.steps
        if self.extra_passes > here.scenario.extra_passes or (is_timed and time.monotonic() > self._give_up_at):
            self._leave()


def _objects_being_built() -> list[Any]:
    frames = (frame for frame in callers() if frame.f_code.co_name == "__init__")
    return [frame.f_locals["self"] for frame in frames if "self" in frame.f_locals]


def _is_a_wrapper(holder: Any) -> bool:
    """Something that builds a DataLoader and can be iterated stands between it and the loop, as accelerate's do."""
    method = getattr(type(holder), "__iter__", None)
    is_own_iterator = hasattr(type(holder), "__next__")
    is_python = hasattr(method, "__code__") and hasattr(holder, "__weakref__")
    return is_python and not is_own_iterator and not isinstance(holder, (Dataset, Module))
