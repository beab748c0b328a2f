"""The comparison of samples against plain Python, and the test of chance against exact odds."""

import math
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from repro_loader.history.values.rows import Rows, column_of
from repro_loader.ledger import chance
from repro_loader.ledger.diff import diff, pass_length, until_repeat

names = st.lists(st.sampled_from([0, 1, 2, 3, 300, 2**63, 2**64 - 1, 2**64 - 2]), max_size=8)
samples = st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from(["0", "1", "'x'"])), min_size=2, max_size=6)
seeded = settings(derandomize=True, deadline=None)


@seeded
@given(names, names)
def test_a_diff_counts_as_multisets_do(expected, observed):
    change, due, got = diff(column_of(expected), column_of(observed)), Counter(expected), Counter(observed)
    assert Counter(change.lost.tolist()) == due - got
    assert Counter(change.repeated.tolist()) + Counter(change.new.tolist()) == got - due
    assert set(change.new.tolist()) == got.keys() - due.keys()
    assert change.kept.tolist() == [row for row, name in enumerate(observed) if name in due]


@seeded
@given(names)
def test_the_first_repeat_is_found(observed):
    lengths = [length for length in range(len(observed) + 1) if len(set(observed[:length])) == length]
    assert until_repeat(column_of(observed)) == lengths[-1]


def test_moved_and_changed_samples_are_told_apart():
    change = diff(column_of([1, 2, 3]), column_of([2, 1, 1, 9]))
    assert (change.moved, diff(column_of([1, 2, 3]), column_of([1, 9, 3])).moved) == (True, False)
    assert change.changed(column_of([10, 20, 30]), column_of([21, 11, 10, 90])).tolist() == [0]


@seeded
@given(samples, st.integers(0, 6))
def test_a_rows_contents_do_not_depend_on_the_rows_beside_it(digests, cut):
    alone = [Rows.of([each]).contents()[0] for each in digests]
    assert Rows.joined([Rows.of(digests[:cut]), Rows.of(digests[cut:])]).contents().tolist() == alone
    assert [one == alone[0] for one in alone] == [each == digests[0] for each in digests]


@seeded
@given(st.integers(1, 200), st.floats(0.01, 0.99))
def test_chance_is_accused_no_more_often_than_the_error_rate(trials, odds):
    accused = [hits for hits in range(trials + 1) if chance.too_many(hits, trials, odds)]
    assert sum(math.comb(trials, k) * odds**k * (1 - odds) ** (trials - k) for k in accused) <= chance.ERROR_RATE


def test_a_run_of_hits_is_judged_exactly_and_more_occasions_need_more():
    assert [chance.too_many(hits, hits, 0.5) for hits in (19, 20)] == [False, True]
    assert not chance.too_many(20, 20, 0.5, occasions=10)


@seeded
@given(st.integers(16, 60), st.integers(0, 4), st.integers(0, 99))
def test_passes_are_told_from_draws_though_the_data_holds_copies(size, copies, seed):
    data, generator = [*range(size), *range(copies)], random.Random(seed)
    passes = [name for _ in range(4) for name in generator.sample(data, len(data))]
    assert pass_length(column_of(passes[:-5])) == len(data)
    assert pass_length(column_of(passes[: len(data) + 5])) is None
    assert pass_length(column_of(generator.choices(data, k=len(passes)))) is None
