"""How a script's run ends: each rank leaves a marker once it has shown enough, and the leader then kills them all.

Leaving the script with an exception would run its `finally` blocks, which save checkpoints and wait for other ranks.
Until it is killed, a rank goes on unrecorded, since the others may need its collectives.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from repro_loader.recording.context import here

POLL = 0.005  # seconds


class Markers:
    """Those of one segment. They are files, since a script may start its ranks by itself."""

    def __init__(self, segment: int) -> None:
        self._segment = segment

    def _file(self, name: object) -> Path:
        return here.meeting / f"segment-{self._segment}-{name}"

    def mark_through(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._file(rank).touch()

    def are_through(self, ranks: Iterable[int]) -> bool:
        return all(self._file(rank).exists() for rank in ranks)

    def mark(self, fact: str) -> None:
        self._file(fact).touch()

    def has(self, fact: str) -> bool:
        return self._file(fact).exists()


def wait_to_be_killed() -> NoReturn:
    while True:
        time.sleep(1)
