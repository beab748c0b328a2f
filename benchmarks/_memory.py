"""The data's share of summed PSS, at several worker counts."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from ._measure import against, summed_pss

WORKER_COUNTS = (1, 2, 4, 8)

# Given a worker count and a size, returns a loader. A worker's first batch must come after it has read all the
# data, and it must go on holding that data.
Build = Callable[[int, int], Iterable[Any]]


def _pss_while_loading(build: Build, workers: int, size: int) -> float:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    batches = iter(build(workers, size))
    for _ in range(workers):
        next(batches)
    return summed_pss()


def _in_fresh_process(build: Build, workers: int, size: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(_pss_while_loading, build, workers, size).result()


def compare(builds: Mapping[str, Build], size: int, judged: str) -> None:
    """Print each pipeline's summed PSS with ``size`` of data, less that of the same pipeline with none."""
    if not psutil.LINUX:
        print("skipped: only Linux reports PSS")
        return
    print(f"{'MB at workers':16}" + "".join(f"{workers:8}" for workers in WORKER_COUNTS))
    for name, build in builds.items():
        shares = [_in_fresh_process(build, n, size) - _in_fresh_process(build, n, 0) for n in WORKER_COUNTS]
        growth = shares[-1] / shares[0]
        verdict = f"; {against(growth, 1.15, 'x')}" if name == judged else ""
        print(f"{name:16}" + "".join(f"{share:8.0f}" for share in shares) + f"   {growth:.2f}x{verdict}", flush=True)
