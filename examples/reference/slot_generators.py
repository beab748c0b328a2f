"""In a pool where any worker may take any task, the draws still depend on the task alone."""

import multiprocessing
import random

from repro_loader.reference import SlotGenerators

generators = None


def start_worker(shared):
    global generators
    generators = shared


def make_batch(task):
    with generators.use(task):
        return [random.random() for _ in range(4)]


def run(workers):
    with multiprocessing.Pool(workers, start_worker, [SlotGenerators(num_slots=4, seed=0)]) as pool:
        return pool.map(make_batch, range(16), chunksize=1)


def main():
    batches = run(workers=3)
    print(f"{len(set(map(tuple, batches)))} different batches; same with one worker: {run(workers=1) == batches}")


if __name__ == "__main__":
    main()
