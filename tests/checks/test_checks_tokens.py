"""Checks of text that each run cuts into other rows."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from simulator import At, checked, compared, dealt, run, shuffled, trace

from repro_loader.errors import UsageError
from repro_loader.history import events
from repro_loader.history.values.rows import Rows
from repro_loader.history.values.text import Text
from repro_loader.settings.perturbations import ReadSource

OVERLAP, MISSING = NAMES = ("shard-overlap", "missing-samples")
WIDTH, BATCH = 32, 2


def documents(count=120, seed=0):
    own = random.Random(seed)
    return [own.choices(range(1, 5000), k=own.randrange(30, 70)) for _ in range(count)]


TEXT = documents()


@dataclass
class Packer:
    """Joins the documents that `share` gives a rank, and cuts them into rows."""

    share: Callable = dealt
    text: list = None
    source: list = None
    has_text: Callable = lambda at: True
    endless: bool = False
    draws: bool = False  # whether it is a script that draws from a generator at each step

    def run(self, scenario, replicas=1):
        if scenario.has(ReadSource):
            return trace([events.Source(Rows(len(self.source), {}), Text.of(map(np.array, self.source)))], scenario)
        happened = []
        for rank, epoch in itertools.product(range(scenario.ranks), range(scenario.epochs)):
            for event in self._epoch(At(scenario, rank, epoch)):
                event.rank = rank
                happened.append(event)
        return trace([events.Built("iterable", endless=self.endless), *happened], scenario)

    def _epoch(self, at):
        tokens = np.array([token for each in self.share(at, self.text or TEXT) for token in each])
        batches = tokens[: len(tokens) - len(tokens) % (WIDTH * BATCH)].reshape(-1, BATCH, WIDTH)
        yield events.EpochStart(at.epoch, None)
        if self.draws:
            yield events.PassOf(events.MODEL_INPUTS, "", "", "", "")
        for step, batch in enumerate(batches[: at.max_batches]):
            if self.draws:
                yield events.RankDraws([events.Draw("torch", repr((at.rank, step)), False)])
            rows, digest = [{"": repr(row.tolist())} for row in batch], repr(batch.tolist())
            text = Text.of(batch) if self.has_text(at) else None
            yield events.Batch(at.epoch, digest, {"": digest}, rows=Rows.of(rows, rows), text=text)
        yield events.EpochEnd(at.epoch, truncated=len(batches) > at.max_batches)


def coverage(share=dealt, batches=1000, epochs=1, policy="auto", **others):
    scenarios = [run(ranks, max_batches=batches, epochs=epochs) for ranks in (1, 2)]
    options = {"source": others.get("source"), "coverage": policy, "ranks": (1, 2), "allow": ("uneven-ranks",)}
    return checked("coverage", Packer(share, **others), *scenarios, **options)


def overlapping(at, text):
    return dealt(at, text) + text[:40:2] * at.rank


def overlapping_at_first(at, text):
    return text[:40:2] * at.rank + dealt(at, text)


def losing(at, text):
    return dealt(at, text[: 120 if at.ranks == 1 else 90])


def endless(share):
    return lambda at, text: share(at, text) * 20


def drawn(at, text):
    return random.Random(repr((at.epoch, at.rank))).choices(text, k=len(text) // at.ranks)


@pytest.mark.parametrize("source", [None, TEXT])
def test_documents_that_are_dealt_out_pass(source):
    result = coverage(source=source)
    assert (result.passed(*NAMES), "Coverage is judged on tokens" in result.notes) == (True, True)


def test_repeated_text_is_counted_and_placed():
    witness = coverage(overlapping, source=TEXT).only(OVERLAP, "are repeats").witness[0]
    assert ("in the smallest run" in witness, witness.endswith("came from rank 0 and rank 1")) == (True, True)


def test_lost_text_is_counted_and_placed():
    assert "in the smallest run" in coverage(losing).only(MISSING, "never delivers").witness[0]


def test_what_every_run_loses_shows_only_against_a_source():
    def cut(at, text):
        return [each[:30] for each in dealt(at, text)]

    assert coverage(cut).passed(*NAMES)
    assert "Carry what is left" in coverage(cut, source=TEXT).only(MISSING).fix


def test_a_source_of_other_text_is_refused():
    with pytest.raises(UsageError, match="do not match the data"):
        coverage(source=documents(seed=1))


def test_an_endless_stream_is_judged_on_its_first_pass():
    assert coverage(endless(dealt), 250).passed(*NAMES)
    coverage(endless(overlapping_at_first), 250).only(OVERLAP, "In the first pass")
    coverage(endless(losing), 250).only(MISSING, "Every reader has begun again")


@pytest.mark.parametrize("source", [None, TEXT])
def test_a_prefix_can_show_an_overlap_but_no_loss(source):
    result = coverage(batches=20, source=source, endless=True)
    assert (result.passed(OVERLAP), "only a prefix" in result.why_unchecked(MISSING)) == (True, True)
    coverage(lambda at, text: text[at.rank :], 30, source=source).only(OVERLAP, "come from several readers")


@pytest.mark.parametrize("source", [None, TEXT])
def test_readers_that_are_far_apart_could_meet_later(source):
    result = coverage(
        lambda at, text: text[1 + 60 * at.rank :] if at.ranks > 1 else text, 20, source=source, endless=True
    )
    assert all("only a prefix" in result.why_unchecked(name) for name in NAMES)


def test_text_that_is_drawn_is_not_due():
    assert "drawn at random" in coverage(drawn, epochs=2).why_unchecked(MISSING)
    assert coverage(drawn, epochs=2, policy="any").passed(*NAMES)


def test_ranks_that_draw_the_same_text_overlap():
    coverage(lambda at, text: shuffled(text, at.epoch)[:60], epochs=2).only(OVERLAP, "the very same samples")
    shifted = coverage(lambda at, text: shuffled(text, at.epoch)[at.rank : 60], epochs=2)
    assert "drawn at random" in shifted.why_unchecked(*NAMES)


def test_other_text_on_more_ranks_leaves_the_baseline_in_doubt():
    result = coverage(lambda at, text: dealt(at, text) + documents(30, seed=1) * at.rank)
    assert "pass source=" in result.why_unchecked(MISSING)


@pytest.mark.parametrize("batches", [1000, 20])
def test_text_that_is_too_repetitive_is_not_checked(batches):
    text = random.Random(0).choices(TEXT[:3], k=120)
    assert "too repetitive" in coverage(batches=batches, text=text, source=text).why_unchecked(OVERLAP)


def test_a_run_with_no_text_is_not_checked():
    result = coverage(epochs=2, has_text=lambda at: at.ranks == 1 or not at.epoch)
    assert "no field of tokens" in result.why_unchecked(*NAMES)


def test_readers_that_begin_with_the_same_rows_overlap_in_a_short_run():
    result = coverage(lambda at, text: text[at.ranks - 1 :], 5)
    result.only(OVERLAP, "deliver the very same samples")


def test_a_script_that_draws_its_batches_is_judged_on_them():
    result = coverage(dealt, 20, draws=True)
    assert (result.found, "draws each batch at random" in result.notes) == ({}, True)


def sliding(share, stride=24):
    def windows(at, text):
        tokens = [token for each in share(at, text[:30]) for token in each]
        return [tokens[start : start + WIDTH] for start in range(0, len(tokens) - WIDTH, stride)]

    return windows


def all_but_the_start(at, text):
    return text[at.rank :]


@pytest.mark.parametrize("source", [None, TEXT[:30]])
@pytest.mark.parametrize("stride", [8, 16, 24])
def test_windows_that_slide_overlap_only_if_the_ranks_share_text(stride, source):
    assert coverage(sliding(dealt, stride), source=source).passed(*NAMES)
    coverage(sliding(all_but_the_start, stride), source=source).only(OVERLAP)


def test_windows_that_slide_without_end_are_judged_on_the_first_pass():
    assert coverage(endless(sliding(dealt)), 250, source=TEXT[:30]).passed(*NAMES)
    coverage(endless(sliding(all_but_the_start)), 250, source=TEXT[:30]).only(OVERLAP, "In the first pass")


@pytest.mark.parametrize(
    ("share", "batches", "source"),
    [
        (sliding(all_but_the_start, 16), 30, None),
        (endless(sliding(all_but_the_start, 16)), 250, TEXT[:30]),
    ],
    ids=["a prefix", "without end"],
)
def test_windows_that_repeat_much_could_hide_an_overlap(share, batches, source):
    assert "too repetitive" in coverage(share, batches, source=source).why_unchecked(OVERLAP)


def test_windows_that_slide_overlap_if_they_make_more_of_the_same_text():
    coverage(sliding(lambda at, text: text[:12:2] * at.rank + dealt(at, text), 16)).only(OVERLAP)


def test_copies_of_a_few_documents_are_not_taken_for_a_first_pass():
    text = random.Random(0).choices(TEXT[:5], k=2000)
    assert coverage(batches=400, text=text).found == {}


@pytest.mark.parametrize("batches", [3, 8])
def test_a_few_rows_in_common_are_no_pass(batches):
    assert "too little was read" in coverage(all_but_the_start, batches).why_unchecked(OVERLAP)
    assert coverage(dealt, batches, endless=True).passed(OVERLAP)


def test_a_text_whose_copy_would_fit_in_the_tail_is_no_pass():
    assert "too little of it" in coverage(all_but_the_start, text=TEXT[:6]).why_unchecked(OVERLAP)
    assert coverage(dealt, text=TEXT[:6]).passed(OVERLAP)


def test_other_text_does_not_make_up_for_what_a_stream_has_not_reached():
    def replaced(at, text):
        return dealt(at, text if at.ranks == 1 else text[:110] + documents(10, seed=1))

    assert "pass source=" in coverage(endless(replaced), 250).why_unchecked(MISSING)


def test_rows_that_are_cut_anew_depend_on_the_rank_count():
    result = checked("determinism", Packer(), run(max_batches=1000), run(2, max_batches=1000))
    assert "changes with the rank count" in result.notes


def compared_texts(first, second, batches=1000):
    return compared(Packer(text=first), Packer(text=second), run(max_batches=batches))


def test_two_pipelines_have_text_in_common_however_it_is_cut():
    assert compared_texts(TEXT[:60], TEXT[60:]).passed(OVERLAP)
    assert "are in the first too" in compared_texts(TEXT[:60], TEXT[55:]).only(OVERLAP, "tokens in common").witness[0]


def test_rows_that_hold_only_a_preamble_are_not_in_common():
    preamble = list(range(6000, 6000 + WIDTH))
    rows = [preamble if number % 4 == 0 else each[:30] + [7000 + number] * 2 for number, each in enumerate(TEXT)]
    first, second = rows[:60], rows[60:]
    assert compared_texts(first, second).passed(OVERLAP)
    assert "only a prefix" in compared_texts(first, second, 20).why_unchecked(OVERLAP)
