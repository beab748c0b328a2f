"""Make the memory of a process cheap to fork. A check forks hundreds of times, and little else costs as much."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path

import psutil

_COLLAPSE = 25  # advice for `madvise`, since Linux 6.1
_HUGE_PAGE = 2**21


def settle_memory() -> None:
    """Call this after imports, whose objects stay for good."""
    gc.freeze()  # A collection in a child would copy every page.
    # A fork copies an entry for each page, and an exit removes it, so huge pages halve the cost of both. The call fails
    # harmlessly where the kernel is too old or has none to spare. What is allocated later keeps the usual pages.
    for start, size in _heaps() if psutil.LINUX else ():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _COLLAPSE)


def _heaps() -> Iterator[tuple[int, int]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if access == b"rw-p" and name in ([], [b"[heap]"]) and end - start >= _HUGE_PAGE:
            yield start, end - start
