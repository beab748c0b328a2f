"""Event files: one for each process, to which it appends each event as a pickle after its length.

They lie in a folder that only the user can open, last for one run, and hold only our own classes.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from pathlib import Path

from repro_loader.trace.events import Event

PATTERN = "events-*"
INTACT = "intact"  # an empty file, removed when an event could not be written
OUTPUT = "output"  # what the run printed

_LENGTH_BYTES = 4
HEARTBEAT = bytes(_LENGTH_BYTES)  # an entry with no event


def event_file(folder: Path, pid: int) -> Path:
    return folder / PATTERN.replace("*", str(pid))


def encode(event: Event) -> bytes:
    body = pickle.dumps(event, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def read_events(*folders: Path) -> list[Event]:
    events = [event for folder in folders for path in folder.glob(PATTERN) for event in _events_in(path)]
    return sorted(events, key=lambda event: event.time)


def _events_in(path: Path) -> Iterator[Event]:
    with path.open("rb") as file:
        while header := file.read(_LENGTH_BYTES):
            length = int.from_bytes(header, "little")
            # The last entry is cut short if its process was killed.
            if length and len(body := file.read(length)) == length:
                yield pickle.loads(body)
