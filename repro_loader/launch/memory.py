"""How much memory a run will take, and how much the machine or its container has left."""

from __future__ import annotations

import errno
import functools
import os
from contextlib import suppress
from pathlib import Path

import psutil

from repro_loader.history.events import Footprint
from repro_loader.history.trace import Trace
from repro_loader.settings.scenario import Scenario

RESERVE = 512 * 2**20  # bytes that are left to the rest of the machine

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the controller, the files with the limit and the usage, and the keys of the cache.
_ACCOUNTS = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@functools.cache
def _limits() -> list[tuple[int, Path, tuple[str, ...]]]:
    """Return each limit that holds for this process, with its file of usage and its keys of the cache."""
    lines = Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else []
    own = {controller: Path(path.lstrip("/")) for _, controller, path in (line.split(":", 2) for line in lines)}
    found = []
    for controller, limit, usage, cache in _ACCOUNTS:
        group = own.get(controller, Path())
        for folder in (_CGROUPS / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
                found.append((int((folder / limit).read_text()), folder / usage, cache))
    return [each for each in found if each[0] < psutil.virtual_memory().total]


def available() -> int:
    room = [psutil.virtual_memory().available]
    for limit, usage, cache in _limits():
        statistics = dict(map(str.split, usage.with_name("memory.stat").read_text().splitlines()))
        room.append(limit - int(usage.read_text()) + sum(int(statistics.get(key, 0)) for key in cache))
    return int(min(room))


def confine_to_a_share(ranks: int) -> int:
    """Have this process's allocations fail beyond its part of half the free memory, and return that part."""
    share = available() // 2 // ranks
    if psutil.LINUX:
        process = psutil.Process()
        soft, hard = process.rlimit(psutil.RLIMIT_DATA)
        if soft == psutil.RLIM_INFINITY:
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + share, hard))
    return share


def has_run_out(error: BaseException) -> bool:
    """torch's allocator passes on the system's error as text alone."""
    return isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error)


def gigabytes(size: int) -> str:
    return f"{size / 2**30:.1f} GB"


class Needs:
    """Estimates from the runs so far."""

    def __init__(self) -> None:
        self._of_a_rank: dict[int, int] = {}  # by rank count, since ranks may each hold only their share

    def learn(self, trace: Trace) -> None:
        if sizes := [each.size for each in trace.of(Footprint)]:
            self._of_a_rank.setdefault(trace.scenario.ranks, max(sizes))

    def of(self, scenario: Scenario) -> int:
        nearest = max((ranks for ranks in self._of_a_rank if ranks <= scenario.ranks), default=0)
        # A worker that is not forked gets a copy of the data, and the rank holds one more while it sends that.
        copies = 2 + scenario.workers if scenario.workers and scenario.start != "fork" else 1
        return scenario.ranks * copies * self._of_a_rank.get(nearest, 0)
