"""One rank's epoch of 10^7 shuffled samples on 8 ranks, against torch's DistributedSampler."""

from __future__ import annotations

import statistics
import time
from functools import partial
from typing import Any

import torch.utils.data

from repro_loader.reference import DistributedSampler, ElasticSampler, MixedBatchDistributedSampler

from ._measure import against, interleave

SAMPLES = 10**7
RANKS = 8
ROUNDS = 5


def epoch_seconds(sampler: Any, epoch: int) -> float:
    start = time.process_time()
    sampler.set_epoch(epoch)
    count = sum(1 for _ in sampler)
    elapsed = time.process_time() - start
    assert count == SAMPLES // RANKS
    return elapsed


def main() -> None:
    data: Any = range(SAMPLES)
    parts = [range(SAMPLES // 4), range(3 * SAMPLES // 4)]
    samplers = {
        "torch": torch.utils.data.DistributedSampler(data, RANKS, 3),
        "DistributedSampler": DistributedSampler(data, RANKS, 3),
        "MixedBatchDistributedSampler": MixedBatchDistributedSampler(parts, [0.25, 0.75], RANKS, 3),
        "ElasticSampler": ElasticSampler(data, RANKS, 3),
    }
    times = interleave({name: partial(epoch_seconds, sampler) for name, sampler in samplers.items()}, ROUNDS)
    baseline = statistics.median(times.pop("torch"))
    print(f"{'torch':30}{baseline:.3f} s")
    for name, values in times.items():
        seconds = statistics.median(values)
        print(f"{name:30}{seconds:.3f} s, {seconds / baseline:.2f}x; {against(seconds / baseline, 1, 'x')}")


if __name__ == "__main__":
    main()
