"""Count what a process holds: descriptors, threads, child processes and shared memory."""

from __future__ import annotations

import gc
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import shared_memory
from pathlib import Path
from typing import Any

import psutil

from repro_loader.probes.context import emit, here
from repro_loader.probes.patching import Patches
from repro_loader.probes.torch_private import forget_ended_workers
from repro_loader.trace.events import Census

SHARED_MEMORY = Path("/dev/shm")
SEGMENTS = "segments"  # the file that lists the shared memory that a run has made
_SETTLE_SECONDS = 0.2

_previous: dict[int, dict[str, int]] = {}


def live_segments(folder: Path) -> list[Path]:
    listing = folder / SEGMENTS
    names = listing.read_text().splitlines() if listing.exists() else []
    return [path for name in names if (path := SHARED_MEMORY / name).exists()]


def _descriptors() -> list[str]:
    """List the open descriptors, less one for each file: keeping a file open is caching, opening it again is not."""
    if not psutil.LINUX:
        process: Any = psutil.Process()
        return ["a descriptor"] * int(process.num_handles() if psutil.WINDOWS else process.num_fds())
    targets: Counter[str] = Counter()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets[os.readlink(f"/proc/self/fd/{number}")] += 1
    targets.subtract([target for target in targets if os.path.isfile(target)])
    return [target for target, count in targets.most_common()[::-1] for _ in range(count)]


def _holdings() -> dict[str, list[str]]:
    children = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                children.append(child.name())
    return {
        "descriptors": _descriptors(),
        "threads": [thread.name for thread in threading.enumerate()],
        "processes": children,
        "shared memory segments": [path.name for path in live_segments(here.folder)] if here.in_rank else [],
    }


def take_census(moment: str) -> None:
    forget_ended_workers()
    gc.collect()
    deadline, before = time.monotonic() + _SETTLE_SECONDS, _previous.get(os.getpid(), {})
    while True:
        held = _holdings()
        counts = {kind: len(items) for kind, items in held.items()}
        # Threads and processes that were told to stop need a moment to do so.
        if all(count <= before.get(kind, count) for kind, count in counts.items()) or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    _previous[os.getpid()] = counts
    emit(Census(moment, counts, {kind: items[-1] for kind, items in held.items() if items}))


def _create(original: Any, segment: Any, name: Any = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
    original(segment, name, create, *args, **kwargs)
    if create:
        with (here.folder / SEGMENTS).open("a") as listing:
            listing.write(f"{segment.name}\n")


@contextmanager
def watching_segments() -> Iterator[None]:
    with Patches() as patches:
        patches.wrap(shared_memory.SharedMemory, "__init__", _create)
        yield
