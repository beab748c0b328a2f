"""Finding the text of a batch, and aligning two texts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from repro_loader.history.values.fields import WHOLE
from repro_loader.history.values.text import Text, TextFinder
from repro_loader.ledger import alignment
from repro_loader.ledger.alignment import NO_RUN, Alignment, first_occurrences, first_pass, run_length_for, size_of

WORDS = np.random.default_rng(0).zipf(1.2, 20_000) % 5000


def cut(tokens, width):
    return Text.of(np.split(np.asarray(tokens), range(width, len(tokens), width)))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), max_size=9), max_size=9), st.integers(1, 4))
def test_first_occurrences_are_those_of_a_plain_search(rows, k):
    seen, expected = {}, []
    for row in rows:
        for start in range(len(row)):
            run = tuple(row[start : start + k])
            expected.append(seen.setdefault(run, len(expected)) if len(run) == k else NO_RUN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alignment, "_CHUNK", 5)
        assert first_occurrences(Text.of(np.array(row, int) for row in rows), k).tolist() == expected


def test_the_same_text_cut_anew_has_no_loss_and_no_repeat_despite_duplicates():
    documents = np.split(WORDS, 200)
    documents += documents[::5]
    shuffled = np.concatenate(np.random.default_rng(1).permutation(documents))
    found = Alignment(cut(np.concatenate(documents), 32), cut(shuffled, 32), 8)
    assert (found.lost < 64, found.repeats()) == (True, [])


def test_a_loss_and_a_repeat_are_counted_and_placed():
    found = Alignment(cut(WORDS, 64), cut([*WORDS[:500], *WORDS[600:], *WORDS[3000:3050]], 20_000), 8)
    assert 90 <= found.lost <= 100
    (repeat,) = found.repeats()
    assert 40 <= size_of([repeat]) <= 50
    assert 3000 <= found.places[repeat.start] < 3010


def test_letters_need_longer_runs_than_words():
    assert run_length_for(cut(WORDS % 2, 128), 128) > run_length_for(cut(WORDS, 128), 128) > 1


def test_a_first_pass_ends_where_a_cycle_does_and_never_for_random_windows():
    assert abs(first_pass(cut(np.tile(WORDS[:3000], 2), 32), 8) - 3000) < 32
    starts = np.random.default_rng(0).integers(3000, size=2000)
    assert first_pass(Text.of(WORDS[start : start + 32] for start in starts), 8) is None
    assert first_pass(cut(WORDS, 32), 8) is None


ROWS = WORDS[:64].reshape(4, 16)
EXTRAS = {"position_ids": np.tile(np.arange(8), (4, 2)), "mask": np.ones((4, 16), int), "id": np.arange(4)}
BATCHES = {
    "tensor": torch.from_numpy(ROWS),
    "fields": {**EXTRAS, "input_ids": ROWS, "labels": np.where(ROWS % 2, ROWS, -100)},
    "lists": {"mask": [[1] * 16] * 4, "input_ids": ROWS.tolist()},
    "shifted": (torch.from_numpy(ROWS[:, :-1]), torch.from_numpy(ROWS[:, 1:])),
    "uncollated": [{"input_ids": row, "weight": 1.0} for row in ROWS.tolist()],
    "list of tensors": list(torch.from_numpy(ROWS)),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_the_text_of_a_batch_in_any_form(batch):
    text = TextFinder(WHOLE, by_column=False, may_be_one_row=True).read(batch)
    assert (text.tokens.tolist(), text.lengths.tolist()) == (ROWS.ravel().tolist(), [16] * 4)


def test_lists_that_torch_has_collated_by_column():
    batch = default_collate([{"input_ids": row} for row in ROWS.tolist()])
    assert TextFinder(WHOLE, by_column=True, may_be_one_row=False).read(batch).tokens.tolist() == ROWS.ravel().tolist()


@pytest.mark.parametrize("batch", [EXTRAS, torch.rand(4, 16), torch.randperm(64), np.ones((4, 16, 16), np.uint8), "a"])
def test_a_batch_with_no_text(batch):
    assert TextFinder(WHOLE, by_column=False, may_be_one_row=True).read(batch) is None
