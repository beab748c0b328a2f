"""What this platform offers."""

from __future__ import annotations

import os
import sys

# macOS has fork, but its system libraries are not safe in a forked child.
CAN_FORK = hasattr(os, "fork") and sys.platform != "darwin"

ALL_START_METHODS = ("fork", "spawn", "forkserver")
START_METHODS = ALL_START_METHODS if CAN_FORK else ("spawn",)
USUAL_START = START_METHODS[0]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
