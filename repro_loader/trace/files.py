"""Event files: one JSON line per event, one append-only file per process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from repro_loader.trace.events import Draw, Event, Library, LockUse, Sample, Sweep
from repro_loader.trace.packing import from_text, to_text

PATTERN = "events-*"
INTACT = "intact"  # an empty file, removed when an event could not be written
OUTPUT = "output"  # what the run printed

_KINDS = {kind.__name__: kind for kind in Event.__subclasses__()}
_NESTED: dict[str, Callable[[Any], Any]] = {
    "samples": lambda rows: [Sample(*row) for row in rows],
    "draws": lambda rows: [Draw(*row) for row in rows],
    "locks": lambda rows: [LockUse(*row) for row in rows],
    "libraries": lambda rows: [Library(*row) for row in rows],
    "numbers": from_text,
    "skimmed": from_text,
    "wanted": lambda row: LockUse(*row),
}


def event_file(folder: Path, pid: int) -> Path:
    return folder / PATTERN.replace("*", str(pid))


def encode(event: Event) -> bytes:
    return json.dumps([type(event).__name__, vars(event)], separators=(",", ":"), default=to_text).encode() + b"\n"


def read_events(folder: Path) -> list[Event]:
    events: list[Event] = []
    for path in folder.glob(PATTERN):
        with path.open("rb") as lines:
            # An empty line is a heartbeat. An unfinished one was cut when its process was killed.
            events += _joined(decode(line) for line in lines if line.endswith(b"]\n"))
    return sorted(events, key=lambda event: event.time)


def _joined(events: Iterable[Event]) -> Iterator[Event]:
    firsts: dict[int, Sweep] = {}
    for event in events:
        if isinstance(event, Sweep) and event.reader and (first := firsts.setdefault(event.reader, event)) is not event:
            first.numbers = first.numbers.plus(event.numbers)
        else:
            yield event


def decode(line: bytes) -> Event:
    kind, values = json.loads(line)
    for name in _NESTED.keys() & values.keys():
        values[name] = _NESTED[name](values[name])
    return _KINDS[kind](**values)
