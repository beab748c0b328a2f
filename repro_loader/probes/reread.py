"""Read data twice with the same randomness, and see whether reading changed what is stored."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from repro_loader.probes.context import emit, here
from repro_loader.probes.generators import watch
from repro_loader.probes.reach import reachable
from repro_loader.probes.torch_private import Fetcher
from repro_loader.trace.digest import Description, describe, digest_leaf
from repro_loader.trace.events import Reread
from repro_loader.trace.fields import SCALARS, is_array

_MAX_FETCHES = 16
_MAX_STREAM = 2000
_MAX_SEARCHES = 4  # digesting the whole store is slow
_STORE_WIDTH = 5000

_reads = itertools.count()
_searches = itertools.count()
_untouched: dict[int, dict[str, str]] = {}  # each dataset's store before its first read


def _wanted() -> bool:
    return here.scenario.experiment == "reread" and next(_reads) < _MAX_FETCHES


def check_fetch(fetcher: Fetcher, indices: Any) -> None:
    def read() -> list[Description]:
        seen: list[Description] = []

        def collate(samples: Any) -> Any:  # a collate function that pads or scales in place is a common cause
            seen.extend(map(_described, samples if fetcher.batched and isinstance(samples, list) else [samples]))
            return fetcher.collate(samples)

        batch = fetcher.fetch(indices, None, collate)
        return [*seen, _described(batch)]

    if fetcher.stream is None and _wanted():
        _compare(fetcher.dataset, read)


def check_stream(dataset: Any) -> None:
    def read() -> list[Description]:
        samples = list(map(_described, itertools.islice(dataset, _MAX_STREAM)))
        # Only a whole pass can be compared, since a second one may come in another order.
        return samples if len(samples) < _MAX_STREAM else []

    if isinstance(dataset, IterableDataset) and _wanted():
        _compare(dataset, read)


def _described(sample: Any) -> Description:
    return describe(sample, here.ignore, show=True)


def _stored(dataset: Any) -> dict[str, str]:
    stored = {}
    for path, value in reachable({"dataset": dataset}, _STORE_WIDTH):
        # A lone value that is a direct attribute is a counter or a cursor rather than data.
        if (is_array(value) and ("[" in path or getattr(value, "shape", None) not in ((), (1,)))) or (
            type(value) in SCALARS and "[" in path
        ):
            stored[path] = digest_leaf(value)[0]
        elif type(value) is list and "[" in path:
            stored[path] = f"{len(value)} items"
    return stored


def _changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    # A value that only moved, as in a list shuffled in place, has not changed.
    old, new = Counter(before.values()), Counter(after.values())
    changed = [path for path, digest in after.items() if before.get(path, digest) != digest]
    return [path for path in changed if old[after[path]] != new[after[path]] or old[before[path]] != new[before[path]]]


def _compare(dataset: Any, read: Callable[[], list[Description]]) -> None:
    def read_again() -> list[Description]:
        with watch.rewound():
            return read()

    if id(dataset) not in _untouched:
        _untouched[id(dataset)] = _stored(dataset)
    first, second = read_again(), read_again()
    if not first or not second:
        return
    known = {sample.digest for sample in first}
    new = next((sample for sample in second if sample.digest not in known), None)
    if new is None or next(_searches) >= _MAX_SEARCHES:
        emit(Reread())
        return
    before = _stored(dataset)
    read_again()
    after = _stored(dataset)
    changed = _changes(before, after) or _changes(_untouched[id(dataset)], after)
    old = max(first, key=lambda sample: len(sample.fields.items() & new.fields.items()))
    field = next((path for path in new.fields if old.fields.get(path) != new.fields[path]), "")
    emit(Reread(changed[0] if changed else None, field, old.shown.get(field, "?"), new.shown.get(field, "?")))
