"""Run a source once in the main process, and choose how its items reach the workers."""

import numpy as np
from torch.utils.data import get_worker_info

from repro_loader.reference import RunOnceLoader, round_robin, shard, shard_chunks


def load_chunks():
    for start in (0, 5):
        yield np.arange(start, start + 5)


def by_size(position, item, num_workers):
    """A policy of one's own: small numbers to the first worker, the rest to the last."""
    return [0 if item < 5 else num_workers - 1]


def tag_with_worker(items):
    for item in items:
        yield get_worker_info().id, int(item)


def show(title, source, *stages, **options):
    received = {0: [], 1: []}
    for worker, item in RunOnceLoader(source, *stages, tag_with_worker, batch_size=None, num_workers=2, **options):
        received[worker].append(item)
    print(f"{title}: {received}")


def main():
    show("broadcast, then shard", range(10), shard)
    show("broadcast chunks, then shard their samples", load_chunks, shard_chunks)
    show("round robin", range(10), policy=round_robin)
    show("own policy", range(10), policy=by_size, buffer_size=5)


if __name__ == "__main__":
    main()
