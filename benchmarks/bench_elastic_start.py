"""Time and memory to ElasticSampler's first index at 10^10 samples."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from functools import partial
from typing import Any

from repro_loader.reference import ElasticSampler

from ._measure import MB, against, interleave

SAMPLES = 10**10
ROUNDS = 21


def milliseconds_to_first_index(state: dict[str, Any] | None, seed: int) -> float:
    start = time.perf_counter()
    sampler = ElasticSampler(SAMPLES, 6, 3, seed=seed)
    if state is not None:
        sampler.load_state_dict(state)
    next(iter(sampler))
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    halfway = ElasticSampler(SAMPLES, 8, 0).state_dict(consumed=SAMPLES // 16)
    starts = {"fresh": None, "resumed": halfway}
    times = interleave({name: partial(milliseconds_to_first_index, state) for name, state in starts.items()}, ROUNDS)
    for name, values in times.items():
        median = statistics.median(values)
        print(f"{name:8}{median:.2f} ms (slowest {max(values):.2f}); {against(median, 10, ' ms')}")
    tracemalloc.start()
    milliseconds_to_first_index(halfway, 0)
    print(f"peak memory {tracemalloc.get_traced_memory()[1] / MB:.2f} MB")


if __name__ == "__main__":
    main()
