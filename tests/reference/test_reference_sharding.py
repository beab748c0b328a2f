import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference_helpers import refused, samples
from torch.utils.data import DataLoader

from repro_loader.reference import DistributedSampler, ShardedStream


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(size=st.integers(0, 40), ranks=st.integers(1, 9), tail=st.sampled_from(["pad", "drop", "exact"]))
def test_a_rank_gets_what_the_sampler_would_give_it(size, ranks, tail):
    assume(tail != "drop" or size >= ranks)
    for rank in range(ranks):
        stream = ShardedStream(range(size), ranks, rank, tail=tail)
        expected = list(DistributedSampler(range(size), ranks, rank, shuffle=False, tail=tail))
        assert list(stream) == expected
        assert len(stream) == len(expected)


@pytest.mark.parametrize("tail", ["pad", "drop", "exact"])
def test_batches_and_length_do_not_depend_on_the_worker_count(tail):
    for rank in (0, 2):
        stream = ShardedStream(range(43), 3, rank, tail=tail, batch_size=4)
        loader = DataLoader(stream, 4, num_workers=3, collate_fn=list)
        assert list(loader) == list(DataLoader(stream, 4, collate_fn=list))
        assert len(loader) == 4


def test_ranks_yield_equally_many_batches_whatever_the_batch_size():
    loaders = [DataLoader(ShardedStream(range(17), 2, rank), 4, num_workers=2, collate_fn=list) for rank in range(2)]
    first, second = map(list, loaders)
    assert list(map(len, first)) == list(map(len, second))
    assert sorted(samples(first + second)) == [0, *range(17)]


def test_an_endless_stream_is_read_lazily():
    assert list(itertools.islice(ShardedStream(itertools.count(), 3, 1, tail="drop"), 3)) == [1, 4, 7]


def test_a_used_iterator_is_an_error_and_not_an_empty_epoch():
    stream = ShardedStream(iter(range(4)), 2, 0)
    assert list(stream) == [0, 2]
    with pytest.raises(RuntimeError, match="an earlier pass has used"):
        list(stream)


SHUFFLES = {
    "random": (random.seed, lambda size: random.sample(range(size), size)),
    "numpy": (np.random.seed, lambda size: np.random.permutation(size).tolist()),
    "torch": (torch.manual_seed, lambda size: torch.randperm(size).tolist()),
}


class Shuffled:
    def __init__(self, library, size, seed=None):
        self.library, self.size, self.seed = library, size, seed

    def __iter__(self):
        seed, shuffle = SHUFFLES[self.library]
        if self.seed is not None:
            seed(self.seed)
        yield from shuffle(self.size)


@pytest.mark.parametrize("library", SHUFFLES)
@pytest.mark.parametrize(("size", "ranks", "workers"), [(12, 1, 2), (10**5, 2, 0)])
def test_a_shuffle_that_would_differ_between_readers_is_refused(library, size, ranks, workers):
    with refused(ValueError, "draws from a global generator"):
        next(iter(DataLoader(ShardedStream(Shuffled(library, size), ranks, 0), num_workers=workers)))


@pytest.mark.parametrize("library", SHUFFLES)
def test_a_stream_may_seed_its_own_shuffle_and_a_single_reader_needs_no_seed(library):
    SHUFFLES[library][0](7)  # The program has the same seed as the stream.
    shares = [list(ShardedStream(Shuffled(library, 12, seed=7), 2, rank)) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == sorted(ShardedStream(Shuffled(library, 12), 1, 0)) == list(range(12))


def test_sharding_leaves_the_generators_as_the_stream_alone_would():
    def draws_after(stream):
        for seed, _ in SHUFFLES.values():
            seed(3)
        list(stream)
        return [shuffle(9) for _, shuffle in SHUFFLES.values()]

    for stream in (range(6), Shuffled("numpy", 6, seed=1)):
        assert draws_after(ShardedStream(stream, 2, 0)) == draws_after(stream)
