"""See whether reading data changes what is stored.

A change counts if a second read with the same randomness differs, or if the same stored record changes again later. One
that happens once and shows in no read, such as decoding on first use, is harmless. So is scratch space, which is known
by being written for one batch and again for the next.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from repro_loader.history.events import Reread
from repro_loader.history.values.digest import Description, describe
from repro_loader.recording.context import emit, emit_once, here
from repro_loader.recording.hooks import Probe
from repro_loader.recording.randomness.generators import Moment, watch
from repro_loader.recording.state.store import Stock, without_scratch
from repro_loader.recording.torch_private import Fetcher
from repro_loader.settings.perturbations import ReadTwice

_MOST_FETCHES = 16  # that are read twice
_MOST_SEARCHES = 4  # for what made two reads differ; taking stock is slow
_FETCHES_READ_AGAIN = 2  # in later epochs
_STEPS_TO_TELL_SCRATCH = 2
_USUAL_SAMPLES = 8  # for data with no length


class _Store:
    """What one dataset holds, from before its first read."""

    def __init__(self, root: str, dataset: Any) -> None:
        self._root, self._dataset = root, dataset
        is_sized = (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
        )
        self._samples = len(dataset) if is_sized else _USUAL_SAMPLES
        self.pristine = self.latest = self.take_stock()
        self.changed_once: set[str] = set()
        self.fetched: list[Any] = []
        self.searches = 0
        self._last_step = self.pristine
        self._written: list[set[str]] = []  # for each of the first batches

    def note_step(self) -> None:
        """Note what the batch just made has written to."""
        if here.epoch == 0 and not here.skimming and len(self._written) < _STEPS_TO_TELL_SCRATCH:
            before, self._last_step = self._last_step, self.take_stock()
            self._written.append(set(before.differences(self._last_step)))

    def take_stock(self) -> Stock:
        return Stock(self._root, self._dataset, self._samples)

    def note_changes(self) -> None:
        """Compare with the latest stock, since when only loading has run."""
        before, after = self.latest, self.take_stock()
        changed = [
            path
            for path in before.changes_to(after)
            if path in after.places and self.pristine.holds_data(path) and self.pristine.is_record(path)
        ]
        changed = [
            path for path in changed if not (before.was_rebuilt(path, after) or before.is_in_a_queue(path, after))
        ]
        knows_scratch = len(self._written) == _STEPS_TO_TELL_SCRATCH
        changed = without_scratch(changed, *self._written) if knows_scratch else changed
        path = next((path for path in changed if path in self.changed_once), None)
        if path and not knows_scratch:
            emit_once(Reread(doubt=f"loading changes {path}, and one batch does not tell data from scratch space"))
        elif path:
            emit_once(
                Reread(path, first=self.pristine.places[path].shown, second=after.places[path].shown, of_store=True)
            )
        self.changed_once.update(changed)
        self.latest = after
        emit_once(Reread())


@dataclass
class _FirstRead:
    """It is the loader's own, so that other probes see what only a first read does."""

    store: _Store
    indices: Any
    began: Moment
    seen: list[Description] = field(default_factory=list)


class RereadProbe(Probe):
    name = "reread"
    wanted_by = ReadTwice

    def __init__(self) -> None:
        self._stores: dict[int, _Store] = {}
        self._pipeline: _Store | None = None  # all of it, until a DataLoader shows which part is the dataset
        self._streaming: list[_Store] = []
        self._first: _FirstRead | None = None

    def no_pipeline_left(self) -> None:
        self._stores, self._pipeline, self._streaming, self._first = {}, None, [], None

    def pipeline_built(self, batches: Any) -> None:
        if not here.plain_loader:
            self._pipeline = _Store("pipeline", batches)

    def epoch_begins(self) -> None:
        if self._pipeline:
            self._pipeline.latest = self._pipeline.take_stock() if here.epoch else self._pipeline.pristine
            self._streaming = [self._pipeline]

    def pass_begins(self, loader: Any, sent: Any) -> None:
        self._streaming = [store for store in self._streaming if store is not self._pipeline]
        self._pipeline = None

    def reader_begins(self, dataset: Any) -> None:
        if here.epoch >= here.scenario.epochs:  # A script may make many more passes on its way to a later loader.
            self._stores.pop(id(dataset), None)
            return
        if known := self._stores.get(id(dataset)):
            known.latest = known.take_stock()  # What set_epoch has changed is not the doing of loading.
        store = known or self._stores.setdefault(id(dataset), _Store("dataset", dataset))
        # A stream is not read for our sake, since it may be slow or endless: its passes are compared instead.
        if isinstance(dataset, IterableDataset):
            self._streaming.append(store)

    def batch_recorded(self, batch: Any, number: int) -> None:
        for store in {*self._streaming, *(store for store in self._stores.values() if store.fetched)}:
            store.note_step()

    def epoch_ends(self, truncated: bool) -> None:
        for store in self._streaming:
            store.note_changes()
            if truncated and store.changed_once:
                emit_once(Reread(doubt=f"loading changes {min(store.changed_once)}, which was not read again"))
        self._streaming = []

    def before_fetch(self, fetcher: Fetcher, indices: Any, number: int) -> None:
        store, self._first = self._stores.get(id(fetcher.dataset)), None
        if store is None or fetcher.stream is not None:
            return
        if number == 0 and store.fetched:
            for earlier in store.fetched[:_FETCHES_READ_AGAIN]:
                _read(fetcher, earlier)
            store.note_changes()
        elif len(store.fetched) == number < _MOST_FETCHES:
            store.fetched.append(copy.copy(indices))
            self._first = _FirstRead(store, copy.copy(indices), watch.moment())

    def before_collate(self, samples: Any) -> None:
        if self._first:
            self._first.seen = _described(samples)

    def after_collate(self, fetcher: Fetcher, batch: Any) -> None:
        first, self._first = self._first, None
        if first:
            first.seen.append(describe(batch, here.scope, show=True))
            _read_again(first, fetcher)
            if len(first.store.fetched) == min(_FETCHES_READ_AGAIN, here.scenario.extent.max_batches):
                first.store.note_changes()


def _described(samples: Any) -> list[Description]:
    return [describe(each, here.scope, show=True) for each in (samples if isinstance(samples, list) else [samples])]


def _read(fetcher: Fetcher, indices: Any, at: Moment | None = None) -> list[Description]:
    seen: list[Description] = []

    def collate(samples: Any) -> Any:  # A collate function that pads or scales in place is a common cause.
        seen.extend(_described(samples))
        return fetcher.collate(samples)

    with watch.rewound(at):
        batch = fetcher.fetch(indices, None, collate)
    return [*seen, describe(batch, here.scope, show=True)]


def _read_again(first: _FirstRead, fetcher: Fetcher) -> None:
    store, second = first.store, _read(fetcher, first.indices, first.began)
    pair = next(((old, new) for old, new in zip(first.seen, second, strict=False) if old.digest != new.digest), None)
    if pair is None or store.searches >= _MOST_SEARCHES:
        emit_once(Reread())
        return
    store.searches += 1
    before = store.take_stock()
    _read(fetcher, first.indices, first.began)
    after = store.take_stock()
    by_this_read = before.changes_to(after)
    changes = [*by_this_read, *store.pristine.changes_to(after)]
    # An array in a cache that was filled by the first read is stored data too.
    cached = [path for path in by_this_read if path not in store.pristine.places and "[" in path]
    cached = [path for path in cached if before.places[path].is_bulk and not before.was_rebuilt(path, after)]
    stored = [path for path in changes if store.pristine.holds_data(path)]
    stored = [path for path in stored if not store.pristine.is_in_a_queue(path, after)]
    data = [path for path in (*stored, *cached) if not before.is_in_a_queue(path, after)]
    old, new = pair
    where = next((path for path in new.fields if old.fields.get(path) != new.fields[path]), "")
    doubt = (
        "" if changes else "two reads with the same randomness differ, and nothing that is stored was seen to change"
    )
    emit(Reread(next(iter(data), None), where, old.shown.get(where, "?"), new.shown.get(where, "?"), doubt=doubt))
