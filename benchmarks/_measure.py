"""What the benchmarks share."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

MB = 2**20
PIPELINES = Path(__file__).with_name("_pipelines.py")


def interleave(sides: Mapping[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Measure every side once per round, rotating who goes first, so that drift affects all alike."""
    names = list(sides)
    results: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(sides[name](number))
    return results


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def against(value: float, limit: float, unit: str = "") -> str:
    return f"target at most {limit:g}{unit}: {'met' if value <= limit else 'MISSED'}"


def summed_pss() -> float:
    """Return the proportional set size of this process and its descendants, in MB. Linux only."""
    process = psutil.Process()
    return sum(member.memory_full_info().pss for member in [process, *process.children(recursive=True)]) / MB
