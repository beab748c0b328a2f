"""Delays that differ between readers and repeat with the seed."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass

import xxhash
from torch.utils.data import get_worker_info

from repro_loader.errors import UsageError


@dataclass(frozen=True)
class SeededDelay:
    """Call it to sleep for `shortest` to `longest` seconds. It keeps no state and touches no random generator."""

    seed: int = 0
    shortest: float = 0.001
    longest: float = 0.003

    def __post_init__(self) -> None:
        if not 0 <= self.shortest <= self.longest < math.inf:
            raise UsageError(f"expected 0 <= shortest <= longest, got {self.shortest!r} and {self.longest!r}")

    def __call__(self, key: int | str = "") -> float:
        """Sleep for a time that the seed, the rank, the worker and `key` fix, and return it."""
        worker = get_worker_info()
        place = ascii((self.seed, os.environ.get("RANK", "0"), worker.id if worker else None, str(key)))
        seconds = self.shortest + (self.longest - self.shortest) * xxhash.xxh32_intdigest(place.encode()) / 2**32
        time.sleep(seconds)
        return seconds
