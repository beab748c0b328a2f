"""Four ranks with three workers each take turns at one resource and print their twelve intervals.

All are spawned, unless the command line names another start method.
"""

import itertools
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from torch.utils.data import DataLoader, Dataset, get_worker_info

from repro_loader.reference import LockedDataset

RANKS, WORKERS = 4, 3
START = sys.argv[1] if sys.argv[1:] else "spawn"


class Tape(Dataset):
    """Stands for a device that serves one reader at a time."""

    def __len__(self):
        return WORKERS

    def __getitem__(self, index):
        start = time.monotonic()
        time.sleep(0.2)
        return start, time.monotonic(), get_worker_info().id


def run_rank(rank):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Nothing is handed down from the parent: the name alone makes this one lock, as it would under torchrun.
    dataset = LockedDataset(Tape(), "example-tape")
    loader = DataLoader(dataset, batch_size=None, num_workers=WORKERS, multiprocessing_context=START)
    return [(start, end, rank, worker) for start, end, worker in loader]


def main():
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context(START)) as ranks:
        intervals = sorted(itertools.chain.from_iterable(ranks.map(run_rank, range(RANKS))))
    origin = intervals[0][0]
    for start, end, rank, worker in intervals:
        print(f"rank {rank} worker {worker}: {start - origin:6.3f} to {end - origin:6.3f} s")
    overlaps = sum(later[0] < earlier[1] for earlier, later in itertools.pairwise(intervals))
    print(f"{len(intervals)} intervals, {overlaps} overlapping")


if __name__ == "__main__":
    main()
