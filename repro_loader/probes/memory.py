"""Measure the memory that a forked worker does not share with its rank. Linux only."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import psutil

from repro_loader.probes.context import emit, here
from repro_loader.trace.events import PrivateMemory

_ROLLUP = Path("/proc/self/smaps_rollup")
# Samples, their collated copy and prefetched batches, at up to 8 bytes a value.
_BYTES_IN_FLIGHT_PER_VALUE = 4 * 8
# A library that is first imported in the worker takes private memory too, but is not data.
_LAZY_IMPORT_MODULES = 50

_modules_at_start = 0


def worker_pass_begins() -> None:
    global _modules_at_start
    _modules_at_start = _modules_at_start or len(sys.modules)


def note_private_memory(fetch_number: int, batch_volume: int) -> None:
    # Walking the page tables takes milliseconds, so do it at fetches 0, 1, 3, 7, ... of plain one-rank runs.
    scenario = here.scenario
    plain = scenario.start == "fork" and not (scenario.delays or scenario.experiment or scenario.resume)
    if here.in_rank or here.rank or here.epoch or not plain or fetch_number & (fetch_number + 1):
        return
    if psutil.LINUX and len(sys.modules) - _modules_at_start < _LAZY_IMPORT_MODULES and _ROLLUP.exists():
        # Dirty pages only: the clean ones of a memory-mapped file belong to the page cache.
        kilobytes = re.findall(r"Private_Dirty:\s+(\d+)", _ROLLUP.read_text())
        emit(PrivateMemory(int(kilobytes[0]) * 1024 - batch_volume * _BYTES_IN_FLIGHT_PER_VALUE))
