import copy
import itertools
import operator
import pickle
import random

import numpy as np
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
    TellsEpochStream,
    add_noise,
    draw,
    global_states,
    samples,
    seed_all,
)
from torch.utils.data import DataLoader

from repro_loader.reference import LockedDataset, SeededDataset, SeededStream, ShardedStream
from repro_loader.reference._random.generators import mix, preserved_globals, seed_globals

quick = settings(derandomize=True, database=None, deadline=None, max_examples=50)


def two_epochs(dataset, **options):
    loader = DataLoader(dataset, 3, collate_fn=list, **options)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append(sorted(samples(loader)))
    return epochs


@quick
@given(seed=st.integers(), epoch=st.integers(0, 2**40), order=st.permutations(range(6)), outer=st.integers(0, 99))
def test_a_sample_depends_on_nothing_that_came_before(seed, epoch, order, outer):
    dataset = SeededDataset(Noisy(), seed=seed)
    dataset.set_epoch(epoch)
    expected = [dataset[index] for index in range(6)]
    seed_all(outer)
    before = global_states()
    assert [dataset[index] for index in order] == [expected[index] for index in order]
    assert global_states() == before


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}])
def test_samples_are_the_same_with_workers(options):
    expected = two_epochs(SeededDataset(Noisy()))
    assert two_epochs(SeededDataset(Noisy()), shuffle=True, **options) == expected
    assert expected[0] != expected[1]


def test_no_two_keys_or_libraries_share_a_stream():
    numbers = []
    for seed, epoch in itertools.product([0, 1, 2**32, 2**64], range(3)):
        dataset = SeededDataset(Noisy(), seed=seed)
        dataset.set_epoch(epoch)
        for index, occurrence in itertools.product(range(3), range(3)):
            numbers += dataset[index, occurrence][1]
    assert len(set(numbers)) == len(numbers)


class Twisters:
    def __getitem__(self, index):
        twister = np.random.MT19937()
        key = torch.get_rng_state().numpy().view(np.uint64)[3:627].astype(np.uint32)
        twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
        from_seed_alone = torch.Generator().manual_seed(torch.initial_seed())
        return (
            torch.randint(2**16, (700,)).tolist(),
            (twister.random_raw(700) % 2**16).tolist(),
            torch.randint(2**16, (700,), generator=from_seed_alone).tolist(),
            torch.initial_seed(),
        )


def test_torch_gets_a_whole_state_and_not_just_32_bits():
    dataset = SeededDataset(Twisters())
    drawn, from_the_state_words, from_seed_alone, initial_seed = dataset[0]
    assert drawn == from_the_state_words
    assert drawn != from_seed_alone
    assert initial_seed != dataset[1][3]


def test_numpy_gets_a_whole_state_and_torchs_follows_from_it():
    with preserved_globals():
        seed_globals("key")
        after_seeding = np.random.randint(2**32, size=5, dtype=np.uint32).tolist()
        torch_words = torch.get_rng_state().numpy().view(np.uint64)[3:627].tolist()
    twister = np.random.MT19937()
    key = np.frombuffer(mix(("key",), 24 + 4 * 624)[24:], np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    assert torch_words + after_seeding == twister.random_raw(629).tolist()


def test_a_replaced_numpy_bit_generator_is_seeded_and_restored_too():
    original, dataset = np.random.get_bit_generator(), SeededDataset(Noisy())
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert dataset[0] == dataset[0]
        assert len({*dataset[0][1], *dataset[1][1]}) == 6
        assert np.random.get_bit_generator().state == np.random.PCG64(0).state
    finally:
        np.random.set_bit_generator(original)


class Normals:
    def __getitem__(self, index):
        if index:
            raise KeyError(index)
        return random.gauss(0, 1), np.random.normal(), torch.randn(()).item()


def test_cached_normals_neither_leak_in_nor_get_lost_even_on_an_error():
    dataset = SeededDataset(Normals())
    expected = dataset[0]
    Normals()[0]
    before = global_states()
    assert dataset[0] == expected
    with pytest.raises(KeyError):
        dataset[1]
    assert global_states() == before


def test_equivalent_indices_give_one_sample():
    dataset = SeededDataset(Noisy(5))
    noises = {dataset[index][1] for index in (4, -1, np.int64(4), torch.tensor(4), (4, 0))}
    assert len(noises) == 1


def test_a_sampler_can_number_its_repeats():
    loader = DataLoader(SeededDataset(Noisy()), 3, sampler=[(2, 0), (2, 1), (2, 0)], num_workers=1, collate_fn=list)
    first, second, first_again = samples(loader)
    assert first == first_again != second


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_has_its_own_epoch_which_reaches_its_persistent_workers(duplicate):
    original = SeededDataset(Noisy())
    original.set_epoch(7)
    sample, twin = original[0], duplicate(original)
    assert twin[0] == sample
    assert two_epochs(twin, num_workers=1, persistent_workers=True) == two_epochs(SeededDataset(Noisy()))
    assert original[0] == sample


def test_a_rank_that_inherits_the_dataset_moves_through_epochs_alone():
    dataset, results = SeededDataset(Noisy(4)), FORK.Queue()

    def rank():
        loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True, collate_fn=list)
        # The workers start before this process's first set_epoch.
        next(iter(loader))
        dataset.set_epoch(1)
        results.put(samples(loader))

    process = FORK.Process(target=rank)
    process.start()
    in_rank = results.get(timeout=PATIENCE)
    process.join()
    assert [[dataset[index] for index in range(4)], in_rank] == two_epochs(SeededDataset(Noisy(4)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: SeededDataset(TellsEpoch()),
        lambda: SeededDataset(torch.utils.data.Subset(TellsEpoch(), [0, 1])),
        lambda: SeededStream(TellsEpochStream()),
        lambda: ShardedStream(TellsEpochStream()),
        lambda: LockedDataset(TellsEpoch(), FORK.Lock()),
        lambda: LockedDataset(TellsEpochStream(), FORK.Lock()),
    ],
)
def test_the_wrapped_dataset_learns_the_epoch_in_persistent_workers(wrap):
    epochs = two_epochs(wrap(), num_workers=1, persistent_workers=True, multiprocessing_context=FORK)
    assert [set(epoch) for epoch in epochs] == [{0}, {1}]


def test_a_stream_repeats_exactly_and_separates_ranks_workers_and_epochs():
    def run(**options):
        return [two_epochs(SeededStream(NoisyStream(), rank=rank), num_workers=2, **options) for rank in range(2)]

    ranks = run()
    noises = [noise for epochs in ranks for epoch in epochs for _, noise in epoch]
    assert len(set(noises)) == 2 * 2 * 2 * 12
    assert run(persistent_workers=True) == ranks


@quick
@given(seed=st.integers(), size=st.integers(0, 6))
def test_a_stream_and_its_consumer_do_not_disturb_each_other(seed, size):
    stream = SeededStream(NoisyStream(size), seed=seed)
    stream.set_epoch(0)
    expected = list(stream)
    seed_all(1)
    own_draws = [draw() for _ in range(size)]
    seed_all(1)
    assert [(item, draw()) for item in stream] == list(zip(expected, own_draws, strict=True))


class ShufflesGlobally:
    def __iter__(self):
        return map(add_noise, random.sample(range(12), 12))


def keyed(ranks, rank):
    return SeededStream(ShardedStream(range(12), ranks, rank), add_noise, key=operator.index, rank=rank)


def sharded_afterwards(ranks, rank):
    return ShardedStream(SeededStream(ShufflesGlobally(), sharded=False, rank=rank), ranks, rank)


@pytest.mark.parametrize("build", [keyed, sharded_afterwards])
def test_a_stream_can_be_independent_of_the_rank_and_worker_count(build):
    expected = two_epochs(build(1, 0))
    first, second = (two_epochs(build(2, rank), num_workers=2) for rank in range(2))
    assert [sorted(first[epoch] + second[epoch]) for epoch in range(2)] == expected
    assert [item for item, _ in expected[0]] == list(range(12))
    assert expected[0] != expected[1]


def test_keys_are_compared_by_value():
    keys = [("a", 1), (np.str_("a"), np.int64(1)), ("a", 2), (b"a", 1)]
    first, same, *others = SeededStream(keys, lambda item: draw(), key=lambda item: item)
    assert first == same
    assert len({first, *others}) == 3
