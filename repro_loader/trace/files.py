"""Event files: one JSON line per event, one append-only file per process."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repro_loader.trace.events import Draw, Event, LockUse, Sample

PATTERN = "events-*"
OUTPUT = "output"  # what the run printed

_KINDS = {kind.__name__: kind for kind in Event.__subclasses__()}
_NESTED: dict[str, Callable[[Any], Any]] = {
    "samples": lambda rows: [Sample(*row) for row in rows],
    "draws": lambda rows: [Draw(*row) for row in rows],
    "locks": lambda rows: [LockUse(*row) for row in rows],
    "wanted": lambda row: LockUse(*row),
}


def event_file(folder: Path, pid: int) -> Path:
    return folder / PATTERN.replace("*", str(pid))


def encode(event: Event) -> bytes:
    return json.dumps([type(event).__name__, vars(event)], separators=(",", ":")).encode() + b"\n"


def read_events(folder: Path) -> list[Event]:
    events = []
    for path in folder.glob(PATTERN):
        with path.open("rb") as lines:
            # An empty line is a heartbeat. An unfinished one was cut when its process was killed.
            events += [decode(line) for line in lines if line.endswith(b"]\n")]
    return sorted(events, key=lambda event: event.time)


def decode(line: bytes) -> Event:
    kind, values = json.loads(line)
    for name in _NESTED.keys() & values.keys():
        values[name] = _NESTED[name](values[name])
    return _KINDS[kind](**values)
