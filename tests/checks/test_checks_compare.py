"""What counts as a difference between two runs."""

import pytest
from simulator import Noise, Pipeline, by_rank, checked, run, whole

from repro_loader.checks import compare
from repro_loader.history.values.rows import Rows

LAST_DIFFERS = Pipeline(fields=lambda at, value: {"id": value, "x": value == 11})
USUAL = Pipeline(fields=lambda at, value: {"id": value, "x": False})
BY_RANKS = "world-size-dependent"


def difference(one, other, scenario):
    found = compare.batch_difference(one.run(scenario), other.run(scenario))
    return found and found.lines("a", "b")


def test_a_batch_past_the_detail_is_compared_field_by_field_and_an_unread_one_not_at_all():
    heading, ours, theirs = difference(USUAL, LAST_DIFFERS, run(max_batches=2, skim=6))
    assert heading == "rank 0, epoch 0, batch 5, field 'x'"
    assert ours.split()[-1] != theirs.split()[-1]
    assert difference(USUAL, LAST_DIFFERS, run(max_batches=2, skim=5)) is None


@pytest.mark.parametrize("scenario", [run(), run(max_batches=2, skim=6)])
def test_epochs_of_different_lengths_differ(scenario):
    assert difference(Pipeline(), Pipeline(size=10), scenario) == [
        "rank 0, epoch 0",
        "  a: 6 batches",
        "  b: 5 batches",
    ]


def test_an_epoch_that_ends_before_another_was_cut_short_differs():
    assert difference(Pipeline(size=4), Pipeline(), run(max_batches=3))[1:] == [
        "  a: 2 batches",
        "  b: 3 batches or more",
    ]


@pytest.mark.parametrize("length", [{"max_batches": 2, "skim": 4}, {"max_batches": 3, "skim": 6}])
def test_how_much_was_read_and_in_what_detail_makes_no_difference(length):
    assert compare.batch_difference(Pipeline().run(run()), Pipeline().run(run(**length))) is None


def test_epochs_after_one_that_was_cut_short_are_compared_only_without_workers():
    later = Pipeline(fields=lambda at, value: {"id": value + at.epoch})
    assert difference(Pipeline(), later, run(1, 1, epochs=2, max_batches=2)) is None
    assert "epoch 1" in difference(Pipeline(), later, run(epochs=2, max_batches=2))[0]
    assert "epoch 1" in difference(Pipeline(), later, run(epochs=2, max_batches=2, skim=6))[0]


def test_values_that_print_alike_or_are_absent_are_told_apart():
    one, other = (Rows.of([{"": digest}], [{"": "0.1"}]) for digest in "ab")
    assert compare.row_difference("", one, 0, other, 0).values == ("0.1 with one digest", "0.1 with another")
    absent = compare.row_difference("", Rows.of([{}]), 0, Rows.of([{"x": "7"}]), 0)
    assert (absent.fields, absent.values) == (("x",), ("(absent)", "7"))


def test_no_worker_is_blamed_for_a_batch_that_a_wrapper_changed():
    assert "worker" not in difference(Pipeline(volume=lambda at: 1, size=10), Pipeline(shuffle=repr), run(1, 2))[0]


def test_a_repeat_that_pads_the_epoch_may_have_other_content():
    padded = Pipeline(by_rank([0, 2], [1, 0]), size=3, fields=lambda at, v: {"id": v, "x": (at.rank, v) == (1, 0)})
    assert checked("determinism", padded, run(), run(2)).passed(BY_RANKS)


def test_indices_into_different_datasets_do_not_name_samples():
    pipeline = Pipeline(
        lambda at, values: values[: 12 // at.ranks],
        fields=lambda at, value: {"id": value * at.ranks + at.rank},
        loader=lambda at: {"parts": [12 // at.ranks]},
    )
    assert checked("determinism", pipeline, run(), run(2)).passed(BY_RANKS)


@pytest.mark.parametrize("layout", [{"stream": True}, {"visible": False, "cut": whole}], ids=["fetched", "cut"])
def test_a_key_names_the_sample_whose_content_changes(layout):
    pipeline = Pipeline(keyed=True, fields=lambda at, value: {"x": at.ranks}, **layout)
    fact = checked("determinism", pipeline, run(), run(2)).only(BY_RANKS, severity="warning")
    assert fact.witness[0] == "epoch 0, sample 0, field 'x'"


def test_nameless_random_samples_differ_if_they_are_new():
    noise = Noise(lambda at, value: (at.workers, at.epoch))
    pipeline = Pipeline(stream=True, fields=lambda at, value: {}, noise=[noise])
    result = checked("determinism", pipeline, run(epochs=2), run(1, 1, epochs=2))
    fact = result.only("worker-count-dependent", severity="warning")
    assert fact.witness == ["epoch 0: 12 of 12 samples with 1 worker are new"]
