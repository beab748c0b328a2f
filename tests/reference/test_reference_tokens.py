"""PackedTokens and Mixture, alone and under ElasticSampler."""

import pickle
from collections import Counter
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from repro_loader.reference import ElasticSampler, Mixture, PackedTokens, SeededDataset
from repro_loader.reference._random.permutation import Permutation

quick = settings(max_examples=60, derandomize=True, deadline=None)


def numbered(lengths):
    """Every token is its own place in the text, counted from 1."""
    offsets = [0, *accumulate(lengths)]
    return [list(range(first + 1, end + 1)) for first, end in pairwise(offsets)], offsets


DOCUMENTS, OFFSETS = numbered([3 + number * 7 % 20 for number in range(150)])


def in_epoch(dataset, epoch=0):
    dataset.set_epoch(epoch)
    return dataset


def column(rows, name="input_ids"):
    return [rows[index][name].tolist() for index in range(len(rows))]


@quick
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=200).filter(any),
    st.integers(2, 40),
    st.integers(0, 1),
    st.integers(0, 9),
)
def test_every_token_comes_once_in_its_document(lengths, row_length, overlap, epoch):
    documents, offsets = numbered(lengths)
    rows = in_epoch(PackedTokens(documents, row_length, overlap=overlap), epoch)
    tokens, owners = column(rows), column(rows, "document_ids")
    text = [*tokens[0], *chain.from_iterable(row[overlap:] for row in tokens[1:])]
    order = [number for number in dict.fromkeys(chain.from_iterable(owners)) if number >= 0]
    assert text[: offsets[-1]] == [token for number in order for token in documents[number]]
    assert sorted(text[: offsets[-1]]) == list(range(1, offsets[-1] + 1))
    assert not any(text[offsets[-1] :])
    assert len(text) - offsets[-1] < row_length
    for row, positions in zip(owners, column(rows, "position_ids"), strict=True):
        assert positions == [place - row.index(owner) for place, owner in enumerate(row)]
    flat = PackedTokens(np.arange(1, offsets[-1] + 1), row_length, offsets=offsets, overlap=overlap)
    assert column(in_epoch(flat, epoch)) == tokens


def test_a_dropped_tail_is_less_than_a_row_and_changes_with_the_epoch():
    rows = PackedTokens(DOCUMENTS, 64, tail="drop")
    lost = [set(range(1, OFFSETS[-1] + 1)) - set(chain(*column(in_epoch(rows, epoch)))) for epoch in (0, 1)]
    assert len(lost[0]) == len(lost[1]) == OFFSETS[-1] % 64
    assert lost[0] != lost[1]


def test_documents_get_new_neighbours_in_each_epoch_unless_unshuffled():
    def neighbours(rows):
        order = list(dict.fromkeys(chain(*column(rows, "document_ids"))))
        return set(pairwise(order))

    rows = PackedTokens(DOCUMENTS, 16)
    assert len(neighbours(in_epoch(rows, 0)) & neighbours(in_epoch(rows, 1))) <= 1
    assert column(in_epoch(PackedTokens(DOCUMENTS, 16, shuffle=False), 5))[0] == list(range(1, 17))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_mapped_file_reaches_persistent_workers_by_name(tmp_path, start):
    np.arange(-1000, OFFSETS[-1] + 1).astype(np.uint16).tofile(tmp_path / "tokens.bin")
    rows = PackedTokens(np.memmap(tmp_path / "tokens.bin", np.uint16, "r", offset=2000)[1:], 16, offsets=OFFSETS)
    assert np.arange(1, 200, dtype=np.uint16).tobytes() not in pickle.dumps(rows)
    sampler = ElasticSampler(rows, shuffle=False)
    loader = DataLoader(rows, 4, sampler=sampler, num_workers=1, multiprocessing_context=start, persistent_workers=True)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        got = torch.cat([batch["input_ids"] for batch in loader]).tolist()
        assert got == column(in_epoch(PackedTokens(DOCUMENTS, 16), epoch))


@pytest.mark.parametrize("make", [lambda: PackedTokens(DOCUMENTS, 64), lambda: Mixture([range(9)], [1], length=30)])
def test_passes_with_no_epoch_are_counted(make):
    counted, told = make(), make()
    for epoch in range(3):
        told.set_epoch(epoch)
        torch.testing.assert_close(list(DataLoader(counted, 4)), list(DataLoader(told, 4)))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: PackedTokens(np.arange(9), 4), "with offsets="),
        (lambda: PackedTokens(np.arange(9), 4, offsets=[0, 4]), "end with the number of tokens, 9, but got 0 and 4"),
        (lambda: PackedTokens(np.arange(9), 4, offsets=np.array([0, 5, 4, 9], np.uint64)), r"offsets\[2\] does"),
        (lambda: PackedTokens(["some text"], 4), r"documents\[0\] must be a flat sequence of integers"),
        (lambda: PackedTokens([[1], [0.5]], 4)[0], r"documents\[1\] must be a flat sequence of integers"),
        (lambda: PackedTokens([[1, 2]], 4, tail="drop"), "2 tokens, which make no row"),
        (lambda: PackedTokens([], 4), "0 tokens"),
        (lambda: PackedTokens(DOCUMENTS, 4, overlap=4), "overlap must be at most 3"),
        (lambda: Mixture([[1], [2]], [1, -1], length=4), r"weights\[1\] must be finite and at least 0"),
        (lambda: Mixture([[1], [2]], [0, 0], length=4), "one above 0"),
        (lambda: Mixture([[1], []], [1, 1], length=4), r"datasets\[1\] is empty"),
        (lambda: Mixture({"web": [1]}, {"wbe": 1}, length=4), r"the keys \['web'\]"),
        (lambda: Mixture([[1], iter([2])], [1, 1], length=4), "map-style"),
        (lambda: Mixture([[1]], [1], length="all"), "'first_exhausted', 'all_exhausted'"),
    ],
)
def test_bad_arguments_are_named(make, said):
    with pytest.raises((TypeError, ValueError), match=said):
        make()


def test_data_that_changes_its_length_is_refused():
    documents, samples = [[1, 2, 3]], [1, 2]
    rows, mixture = PackedTokens(documents, 2), Mixture([samples], [1], length=2)
    documents[0].pop(), samples.pop()
    for dataset in (rows, mixture):
        with pytest.raises(ValueError, match="but had"):
            dataset[0]


def sources(*sizes):
    return [[(source, number) for number in range(size)] for source, size in enumerate(sizes)]


@quick
@given(st.lists(st.sampled_from([0, 0.001, 0.1, 1 / 3, 0.5, 1, 7]), min_size=1, max_size=16).filter(any))
def test_the_shares_hold_in_every_prefix(weights):
    mixture, counts = in_epoch(Mixture(sources(*[5] * len(weights)), weights, length=400)), Counter()
    for index in range(len(mixture)):
        assert mixture[index][0] == mixture.source_of(index)
        counts[mixture.source_of(index)] += 1
        assert all(abs(counts[n] - (index + 1) * weight / sum(weights)) <= 2 for n, weight in enumerate(weights))


def test_each_pass_of_a_source_is_whole_and_in_another_order():
    mixture = Mixture(sources(20, 5000), [1, 1], length=120)
    orders = []
    for epoch in (0, 1):
        small = [number for source, number in in_epoch(mixture, epoch) if source == 0]
        orders += [tuple(small[first : first + 20]) for first in (0, 20, 40)]
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert len(set(orders)) == 6


def test_what_happens_when_a_source_runs_out():
    def counts(length):
        samples = list(in_epoch(Mixture(sources(10, 40), [1, 1], length=length)))
        return Counter(source for source, _ in samples), len(set(samples))

    assert counts("first_exhausted") == ({0: 10, 1: 10}, 20)
    assert counts("all_exhausted") == ({0: 40, 1: 40}, 50)


class Noise:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.rand(()).item()


@pytest.mark.filterwarnings("error")
def test_a_repeated_sample_gets_other_augmentation():
    assert len(set(Mixture([SeededDataset(Noise())], [1], length=9))) == 9


@pytest.mark.parametrize("size", [7, 4097, 10**10])
def test_one_position_of_a_permutation_is_as_in_an_array(size):
    permutation, positions = Permutation(size, "key"), np.array([0, 1, size // 2, size - 1], np.uint64)
    assert [permutation.at(position) for position in positions.tolist()] == permutation(positions).tolist()


def blend():
    web, code = PackedTokens(DOCUMENTS[:100], 8, seed=1), PackedTokens(DOCUMENTS[100:], 8, seed=2)
    return Mixture({"web": web, "code": code}, {"web": 0.7, "code": 0.3}, length=240)


def steps(ranks, workers=0, state=None, stop=None):
    """Return the global batches of 12 rows in epoch 1, and the state after them."""
    loaders = []
    for rank in range(ranks):
        sampler = ElasticSampler(dataset := blend(), ranks, rank, shuffle=False)
        sampler.load_state_dict(state) if state else sampler.set_epoch(1)
        loaders.append(list(DataLoader(dataset, 12 // ranks, sampler=sampler, num_workers=workers))[:stop])
    batches = [
        sorted(row for part in step for row in part["input_ids"].tolist()) for step in zip(*loaders, strict=True)
    ]
    return batches, sampler.state_dict(consumed=len(batches) * 12 // ranks)


@pytest.mark.parametrize(("before", "after", "stop"), [((2, 0), (3, 2), 7), ((4, 1), (1, 0), 1), ((3, 0), (6, 0), 19)])
def test_global_batches_are_the_same_on_any_counts_and_across_a_resume(before, after, stop):
    first, state = steps(*before, stop=stop)
    assert first + steps(*after, state=state)[0] == steps(1)[0]


def test_the_orders_for_a_seed_never_change():
    assert column(in_epoch(PackedTokens(DOCUMENTS, 4, seed=3), 2))[:3] == [
        [785, 786, 787, 788],
        [789, 790, 791, 792],
        [793, 794, 795, 569],
    ]
    assert list(in_epoch(Mixture([range(10), range(100, 10**6)], [1, 2], length=6, seed=3), 2)) == [
        913377,
        2,
        483581,
        42028,
        5,
        190893,
    ]
