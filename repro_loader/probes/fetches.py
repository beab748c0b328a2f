"""Watch each fetch where it happens: which samples, their digests, and what was drawn for each."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Subset

from repro_loader.probes import delays, handles, memory, reread
from repro_loader.probes.census import take_census
from repro_loader.probes.context import emit, emit_once, heartbeat, here
from repro_loader.probes.generators import watch
from repro_loader.probes.indices import Resolver
from repro_loader.probes.patching import Patches
from repro_loader.probes.torch_private import Fetcher, hook_fetchers
from repro_loader.scenario.profiles import DETAILED_SAMPLES
from repro_loader.trace.digest import Description, describe
from repro_loader.trace.events import Draw, Fetch, Overwritten, RankDraws, Sample, Sweep
from repro_loader.trace.packing import number_for, packed

# Each reader keeps readable values for this many samples an epoch, and digests them again before collation.
_CLOSELY_WATCHED = 64

_thread = threading.local()
_readers = itertools.count(1)


def note_rank_draws() -> None:
    if draws := watch.look(fetching=False):
        emit(RankDraws(draws))


def note_overwrite(what: str, value: Any, before: Description) -> None:
    """Record the first field of `value` that is no longer as it was described."""
    now = describe(value, here.ignore).fields
    if changed := [path for path, digest in before.fields.items() if now.get(path, digest) != digest]:
        after = describe(value, here.ignore, show=True).shown
        emit_once(Overwritten(what, changed[0], before.shown.get(changed[0], "?"), after.get(changed[0], "?")))


def _loads_one_by_one(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is getattr(Subset, "__getitems__", False):
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


class _Source:
    """Stands in for the dataset, or for its iterator, during one fetch."""

    original: Any

    def __init__(self, closely_watched: int) -> None:
        self._closely_watched = closely_watched
        self.loaded: list[tuple[Any, Description]] = []
        self.draws: list[Draw] = []

    def _take(self, load: Callable[[], Any]) -> Any:
        sample = load()
        self.draws += watch.look(len(self.loaded))
        self.keep(sample)
        return sample

    def keep(self, sample: Any) -> None:
        self.loaded.append((sample, describe(sample, here.ignore, show=len(self.loaded) < self._closely_watched)))
        heartbeat()

    def __next__(self) -> Any:
        return self._take(lambda: next(self.original))

    def __getitem__(self, index: Any) -> Any:
        return self._take(lambda: self.original[index])

    def __getitems__(self, indices: Any) -> Any:
        if not getattr(self.original, "__getitems__", None):
            return [self[index] for index in indices]
        if _loads_one_by_one(self.original):
            return [self._take(lambda: self.original.__getitems__([index])[0]) for index in indices]  # noqa: B023
        samples = self.original.__getitems__(indices)
        if isinstance(samples, list) and len(samples) == len(indices):
            for sample in samples:
                self.keep(sample)
        return samples


class _Reader:
    """One process's view of one pass over a dataset."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._resolver = Resolver(fetcher.dataset) if fetcher.stream is None else None
        self._opening_draws = watch.look()  # made by a stream's `__iter__`
        self._fetches = self._samples = self._volume = 0
        self._number = next(_readers)
        # Where the rank can list the ids, the readers need not.
        self._sweeps = here.scenario.sweep and here.scenario.skim and not (here.keyed or here.indexed)

    def __call__(self, fetcher: Fetcher, indices: Any) -> Any:
        number, self._fetches = self._fetches, self._fetches + 1
        if self._is_past_the_detail(number):
            return self._skim(fetcher, indices, number)
        note_rank_draws()
        delays.before_fetch(number)
        source = _Source(_CLOSELY_WATCHED - self._samples)

        def collate(samples: Any) -> Any:
            for sample, described in source.loaded[:-1]:
                if described.shown:
                    note_overwrite("sample", sample, described)
            delays.jitter("collate")
            return fetcher.collate(samples)

        began, _thread.fetching = time.monotonic_ns(), True
        try:
            reread.check_fetch(fetcher, indices)
            with handles.watching_reads(number):
                batch = fetcher.fetch(indices, source, collate)
        finally:
            _thread.fetching = False
            delays.after_fetch(number)
        draws, self._opening_draws = [*self._opening_draws, *source.draws, *watch.look()], []
        described = describe(batch, here.ignore)
        emit(Fetch(described.digest, samples := self._identify(fetcher, indices, source), number, began, draws))
        self._sweep(indices, (described for _, described in source.loaded))
        self._samples, self._volume = self._samples + len(samples), described.volume
        memory.note_private_memory(number, self._volume)
        return batch

    def _is_past_the_detail(self, number: int) -> bool:
        scenario = here.scenario
        if scenario.experiment == "scout":  # it only measures the rest
            past = self._samples > DETAILED_SAMPLES
        elif here.in_rank:
            past = here.skimming
        else:  # a wrapper may make one batch out of several
            past = bool(scenario.skim) and number >= scenario.max_batches * (1 if here.plain_loader else 8)
        here.skimming = here.skimming if here.in_rank else past
        return past

    def _skim(self, fetcher: Fetcher, indices: Any, number: int) -> Any:
        def collate(samples: Any) -> Any:
            each = samples if fetcher.batched and isinstance(samples, list) else [samples]
            self._sweep(indices, (describe(sample, here.ignore) for sample in each))
            return fetcher.collate(samples)

        _thread.fetching = True
        try:
            batch = fetcher.fetch(indices, None, collate)
        finally:
            _thread.fetching = False
        heartbeat()
        memory.note_private_memory(number, self._volume)
        return batch

    def _sweep(self, indices: Any, contents: Iterable[Description]) -> None:
        if not self._sweeps:
            return
        positions = self._resolver.all_positions(indices) if self._resolver else None
        if positions is None:
            emit(Sweep("content", packed(number_for(each.digest) for each in contents), self._number))
        else:
            emit(Sweep("index", packed(positions), self._number))

    def _identify(self, fetcher: Fetcher, indices: Any, source: _Source) -> list[Sample]:
        contents = [(described.fields, described.shown) for _, described in source.loaded]
        if self._resolver is None:
            return [Sample(None, *content) for content in contents]
        positions = (
            list(map(self._resolver.position, indices)) if fetcher.batched else self._resolver.positions(indices)
        )
        if len(positions) != len(contents):  # the dataset made the whole batch at once
            contents = [({}, {})] * len(positions)
        return [Sample(position, *content) for position, content in zip(positions, contents, strict=True)]


def is_fetching() -> bool:
    return getattr(_thread, "fetching", False)


def _before_reading(dataset: Any, collate: Any) -> bool:
    if is_fetching() or not here.watching:  # a loader inside a dataset is part of that dataset
        return False
    if here.in_rank:
        note_rank_draws()
        reread.check_stream(dataset)
    else:
        if here.scenario.start != "fork":
            watch.discover({"dataset": dataset, "collate_fn": collate})
        here.iterating = True  # its loader may have been started inside `build`
        watch.begin_epoch()
        if here.scenario.experiment == "leaks":
            take_census("epoch")
    delays.reader_ready()
    return True


@contextmanager
def watching_fetches() -> Iterator[None]:
    with Patches() as patches:
        hook_fetchers(patches, _before_reading, _Reader)
        yield
