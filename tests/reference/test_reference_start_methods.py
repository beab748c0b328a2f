"""All the pieces in two pipelines, since each spawned interpreter costs seconds."""

import operator
from functools import partial

import numpy as np
import pytest
from reference_helpers import Noisy, add_noise, draw, samples

from repro_loader.reference import (
    ElasticSampler,
    FixedWorkerLoader,
    LockedDataset,
    PackedList,
    Prefetcher,
    RunOnceLoader,
    SeededDataset,
    SeededStream,
    ShardedStream,
    SharedLock,
    SlotGenerators,
)
from repro_loader.reference.broken import SharedQueueLoader


class Everything:
    def __init__(self, folder):
        self.seeded = SeededDataset(LockedDataset(Noisy(8), SharedLock("disk", directory=folder)))
        self.records = PackedList({"id": number} for number in range(8))
        self.slots = SlotGenerators(8)

    def set_epoch(self, epoch):
        self.seeded.set_epoch(epoch)
        self.slots.set_epoch(epoch)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with self.slots.use(index):
            from_slot = draw()
        return draw(), from_slot, self.records[index], self.seeded[index]


def map_style_epochs(start_method, folder):
    loader = FixedWorkerLoader(
        Everything(folder),
        2,
        sampler=ElasticSampler(8, 1, 0),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=start_method,
        collate_fn=list,
    )
    prefetcher, epochs = Prefetcher(loader, "cpu"), []
    for epoch in range(2):
        prefetcher.set_epoch(epoch)
        epochs.append(samples(prefetcher))
    return epochs


def stream_epoch(start_method):
    loader = RunOnceLoader(
        # A lambda, which could not be sent to a worker.
        lambda: (np.full(2**16, number) for number in range(6)),
        partial(map, np.max),
        ShardedStream,
        partial(SeededStream, transform=add_noise, key=operator.index),
        num_workers=2,
        multiprocessing_context=start_method,
        collate_fn=list,
    )
    return samples(loader)


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_map_style_pieces_give_what_they_do_under_fork(start_method, tmp_path):
    first, second = map_style_epochs("fork", tmp_path)
    assert map_style_epochs(start_method, tmp_path) == [first, second]
    assert len({sample[3] for sample in first + second}) == 16


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_stream_pieces_give_what_they_do_under_fork(start_method):
    expected = stream_epoch("fork")
    assert stream_epoch(start_method) == expected
    assert [number for number, _ in expected] == list(range(6))


def test_the_shared_queue_works_under_spawn():
    loader = SharedQueueLoader(range(6), num_workers=2, multiprocessing_context="spawn", collate_fn=list)
    assert sorted(samples(loader)) == list(range(6))
