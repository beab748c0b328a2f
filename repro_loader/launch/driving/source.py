"""Read the user's `source`, which says what an epoch should deliver."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.history.events import Source
from repro_loader.history.values.digest import describe
from repro_loader.history.values.fields import is_array
from repro_loader.history.values.rows import Rows
from repro_loader.history.values.text import text_of_documents
from repro_loader.launch.targets.job import is_indexed
from repro_loader.recording.context import heartbeat, here
from repro_loader.settings.limits import MAX_SOURCE_ITEMS, MAX_TOKENS


def read_source(source: Any) -> Source:
    if callable(source) and not is_indexed(source) and not hasattr(source, "__iter__"):
        source = source()
    if isinstance(source, (str, bytes, Mapping)) or not (is_indexed(source) or hasattr(source, "__iter__")):
        raise UsageError(f"source: expected a dataset or a sequence, got a {type(source).__name__}")
    is_flat = is_array(source) and source.ndim == 1 and "int" in str(source.dtype)
    if is_flat and len(source) > MAX_TOKENS:
        raise UsageError(f"source: it has more than {MAX_TOKENS:,} tokens; check a part of the data")
    items = (
        source[:MAX_SOURCE_ITEMS].tolist() if is_flat else list(itertools.islice(_items(source), MAX_SOURCE_ITEMS + 1))
    )
    if not 0 < len(items) <= MAX_SOURCE_ITEMS:
        raise UsageError(f"source: it must have from 1 to {MAX_SOURCE_ITEMS:,} items")
    are_numbers = is_flat or all(type(item) is int for item in items)  # They may be ids, or one long document.
    text = text_of_documents([source if is_flat else items] if are_numbers else items, here.scope)
    if text and len(text) > MAX_TOKENS:
        raise UsageError(f"source: it has more than {MAX_TOKENS:,} tokens; check a part of the data")
    described = [describe(item, here.scope, show=number == 0) for number, item in enumerate(_items(items))]
    return Source(Rows.of([each.fields for each in described], [described[0].shown]), text, are_numbers)


def _items(source: Any) -> Iterator[Any]:
    for item in (source[index] for index in range(len(source))) if not hasattr(source, "__iter__") else source:
        heartbeat()
        yield item
