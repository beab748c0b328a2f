"""The CPU time that SeededDataset adds to a sample."""

from __future__ import annotations

import statistics
import time
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from repro_loader.reference import SeededDataset

from ._measure import against, interleave

SAMPLES = 5000
ROUNDS = 7


def microseconds_per_sample(dataset: Any, round_number: int) -> float:
    start = time.process_time()
    for index in range(SAMPLES):
        dataset[index]
    return (time.process_time() - start) / SAMPLES * 1e6


class Measurement(Dataset[float]):
    """Its one sample is the overhead, measured in whichever process loads it."""

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> float:
        seeded: SeededDataset[int] = SeededDataset(range(SAMPLES))
        seeded.set_epoch(0)
        datasets = {"plain": range(SAMPLES), "seeded": seeded}
        times = interleave({name: partial(microseconds_per_sample, data) for name, data in datasets.items()}, ROUNDS)
        return statistics.median(times["seeded"]) - statistics.median(times["plain"])


def main() -> None:
    (in_worker,) = DataLoader(Measurement(), batch_size=None, num_workers=1)
    (in_trainer,) = DataLoader(Measurement(), batch_size=None)
    print(f"in a worker  {in_worker:6.1f} us per sample; {against(in_worker, 40, ' us')}")
    print(f"no workers   {in_trainer:6.1f} us per sample, with the caller's generators saved and restored")


if __name__ == "__main__":
    main()
