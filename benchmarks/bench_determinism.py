"""What a fixed assignment of batches to workers costs against one shared queue."""

from __future__ import annotations

import random
import statistics
import time
import warnings
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from repro_loader.reference import FixedWorkerLoader
from repro_loader.reference.broken import SharedQueueLoader

from ._measure import against, interleave

BATCH_SIZE = 16
BATCHES = 200
ROUNDS = 15


class Delayed(Dataset[int]):
    def __init__(self, seed: int) -> None:
        generator = random.Random(seed)
        self.delays = [generator.uniform(0.001, 0.003) for _ in range(BATCHES * BATCH_SIZE)]

    def __len__(self) -> int:
        return len(self.delays)

    def __getitem__(self, index: int) -> int:
        time.sleep(self.delays[index])
        return index


def epoch_seconds(loader_type: Any, round_number: int) -> float:
    # Both sides of a round get the same delays.
    loader = loader_type(Delayed(round_number), BATCH_SIZE, num_workers=3, prefetch_factor=2)
    start = time.perf_counter()
    delivered = sum(len(batch) for batch in loader)
    elapsed = time.perf_counter() - start
    assert delivered == BATCHES * BATCH_SIZE
    return elapsed


def main() -> None:
    sides = {"fixed": partial(epoch_seconds, FixedWorkerLoader), "shared": partial(epoch_seconds, SharedQueueLoader)}
    times = interleave(sides, ROUNDS)
    costs = [100 * (fixed / shared - 1) for fixed, shared in zip(times["fixed"], times["shared"], strict=True)]
    lower, cost, upper = statistics.quantiles(costs)
    print(f"SharedQueueLoader  {statistics.median(times['shared']):.3f} s per epoch")
    print(f"FixedWorkerLoader  {statistics.median(times['fixed']):.3f} s per epoch")
    print(f"median cost {cost:+.2f}% (quartiles {lower:+.2f} and {upper:+.2f}); {against(cost, 2.7, '%')}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    main()
