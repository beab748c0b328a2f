import itertools
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import (
    FORK,
    PATIENCE,
    Noisy,
    NoisyStream,
    TellsEpoch,
    draw,
    global_states,
    in_process_group,
    samples,
    seed_all,
)
from torch.utils.data import DataLoader, get_worker_info

from repro_loader.reference import DistributedSampler, FixedWorkerLoader, seed_worker
from repro_loader.reference.broken import SharedQueueLoader


def epochs_of(loader, epochs=(0, 1)):
    results = []
    for epoch in epochs:
        loader.set_epoch(epoch)
        results.append(samples(loader))
    return results


def shuffled(**options):
    return FixedWorkerLoader(Noisy(), 2, shuffle=True, collate_fn=list, **options)


class FirstSampleWaits:
    """Sample 0 is not done until sample ``releaser`` has begun. Each sample is ``(index, worker)``."""

    def __init__(self, releaser):
        self.releaser, self.released = releaser, FORK.Event()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == self.releaser:
            self.released.set()
        if index == 0:
            assert self.released.wait(PATIENCE)
        return index, get_worker_info().id


def test_batch_i_goes_to_worker_i_mod_n_and_comes_in_order_despite_a_slow_worker():
    loader = FixedWorkerLoader(FirstSampleWaits(3), num_workers=2, collate_fn=list, multiprocessing_context=FORK)
    assert samples(loader) == [(index, index % 2) for index in range(8)]


@pytest.mark.parametrize("in_order", [False, True])
def test_the_shared_queue_lets_a_free_worker_take_over(in_order):
    loader = SharedQueueLoader(
        FirstSampleWaits(3), num_workers=2, collate_fn=list, in_order=in_order, multiprocessing_context=FORK
    )
    workers = dict(samples(loader))
    assert sorted(workers) == list(range(8))
    assert workers[1] == workers[2] == workers[3] != workers[0]
    assert not in_order or list(workers) == list(range(8))


def test_ranks_workers_epochs_and_seeds_all_draw_differently():
    noises = [
        number
        for seed, rank in itertools.product(range(2), range(2))
        for epoch in epochs_of(shuffled(seed=seed, rank=rank, num_workers=2))
        for _, noise in epoch
        for number in noise
    ]
    assert len(set(noises)) == 4 * 2 * 24 * 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stray_next_changes_nothing_and_the_callers_generators_are_untouched(options):
    expected = epochs_of(shuffled(num_workers=options.get("num_workers", 1)))
    seed_all(123)
    before, loader = global_states(), shuffled(**options)
    for epoch in (1, 0, 1):
        next(iter(loader))
        assert epochs_of(loader, [epoch]) == [expected[epoch]]
    assert global_states() == before
    assert len(loader) == 12


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(seed=st.integers(), epoch=st.integers(0, 1000), stream=st.booleans())
def test_without_workers_the_trainers_draws_do_not_reach_the_batches(seed, epoch, stream):
    loader = FixedWorkerLoader(NoisyStream(6) if stream else Noisy(6), 2, seed=seed, collate_fn=list)
    loader.set_epoch(epoch)
    expected = list(loader)
    assert [batch for batch in loader if draw()] == expected


class TellsWorkerSeed(Noisy):
    setting = None

    def __getitem__(self, index):
        return get_worker_info().seed, self.setting, draw()


def careless_init(worker_id):
    get_worker_info().dataset.setting = random.random()
    seed_all(0)


def test_a_users_init_runs_seeded_and_cannot_spoil_the_streams():
    def run(rank):
        options = {"num_workers": 2, "worker_init_fn": careless_init, "collate_fn": list}
        return list(itertools.chain(*epochs_of(FixedWorkerLoader(TellsWorkerSeed(2), rank=rank, **options))))

    rows = run(0) + run(1)
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [8, 8, 8]
    assert run(0) == rows[:4]


def test_set_epoch_reaches_the_sampler_and_the_dataset():
    sampler = DistributedSampler(range(4), 1, 0)
    loader = FixedWorkerLoader(TellsEpoch(), batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False))
    assert epochs_of(loader, [5]) == [[5] * 4]
    assert sampler.epoch == 5


def textbook_with_seed_worker(rank):
    torch.manual_seed(0)
    loader = DataLoader(Noisy(4), num_workers=2, worker_init_fn=seed_worker, collate_fn=list)
    return [noise for _ in range(2) for _, noise in samples(loader)]


def test_seed_worker_alone_separates_equally_seeded_ranks(tmp_path):
    first, second = in_process_group(textbook_with_seed_worker, 2, tmp_path)
    assert len(set(first + second)) == 16
    assert textbook_with_seed_worker(0) == first


def test_seed_worker_with_arguments_is_the_loaders_seeding():
    init = partial(seed_worker, seed=3, rank=2, epoch=1)
    plain = DataLoader(Noisy(), 2, num_workers=2, worker_init_fn=init, collate_fn=list)
    fixed = FixedWorkerLoader(Noisy(), 2, seed=3, rank=2, num_workers=2, collate_fn=list)
    assert epochs_of(fixed, [1]) == [samples(plain)]
