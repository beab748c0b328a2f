"""A dataset of 2 GB, checked with only 8 GB of memory to be had. A second process holds the rest. Linux only."""

from __future__ import annotations

import multiprocessing
import threading
from multiprocessing.connection import Connection

import numpy as np
import psutil

from repro_loader import check

from . import _pipelines
from ._measure import MB

GB = 1024 * MB
MACHINE = 8 * GB
SAMPLES = 512


def two_gigabytes(env):
    return _pipelines.correct(env, Resident())


class Resident:
    def __init__(self):
        self.rows = np.ones((SAMPLES, 2 * GB // SAMPLES), np.uint8)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.rows[index, :16].copy(), index


def hold_the_rest(parent: Connection) -> None:
    """What is in use already counts as the small machine's own."""
    _held = np.ones(max(0, psutil.virtual_memory().total - MACHINE), np.uint8)
    parent.send(None)
    multiprocessing.parent_process().join()


def check_and_watch(profile: str) -> None:
    free, done = [psutil.virtual_memory().available], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            free.append(psutil.virtual_memory().available)

    threading.Thread(target=watch, daemon=True).start()
    report = check(two_gigabytes, profile=profile)
    done.set()
    passed = sum(each.status == "passed" for each in report.checks)
    print(f"{profile}: {len(report.findings)} findings and {passed} checks passed in {report.seconds:.0f} s")
    print(f"  {free[0] / GB:.1f} GB free before, and never less than {min(free) / GB:.1f} GB")
    print(*(f"  {note}" for note in report.notes), sep="\n", flush=True)


def main() -> None:
    if not psutil.LINUX or psutil.swap_memory().total:
        print("skipped: memory can be held back only on Linux with no swap")
        return
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.Process(target=hold_the_rest, args=(theirs,), daemon=True)
    holder.start()
    ours.recv()
    for profile in ("quick", "standard"):
        check_and_watch(profile)
    assert holder.is_alive(), "the system ran out of memory"


if __name__ == "__main__":
    main()
