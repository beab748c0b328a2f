"""What counts as a difference between two runs."""

import pytest
from simulator import Noise, Pipeline, by_rank, run

from repro_loader.checks import compare
from repro_loader.trace.events import Fetch, Sample

LABELS = ("a", "b")
LAST_DIFFERS = Pipeline(fields=lambda at, value: {"id": value, "x": value == 11})
USUAL = Pipeline(fields=lambda at, value: {"id": value, "x": False})


def difference(one, other, scenario):
    return compare.batch_difference(one.run(scenario), other.run(scenario), LABELS)


def test_a_skimmed_batch_is_compared_by_its_digest_and_an_unread_one_not_at_all():
    heading, ours, theirs = difference(USUAL, LAST_DIFFERS, run(max_batches=2, skim=6))
    assert heading == "rank 0, epoch 0, batch 5"
    assert ours.split()[-1] != theirs.split()[-1]
    assert difference(USUAL, LAST_DIFFERS, run(max_batches=2, skim=5)) is None


@pytest.mark.parametrize("scenario", [run(), run(max_batches=2, skim=6)])
def test_epochs_of_different_lengths_differ(scenario):
    assert difference(Pipeline(), Pipeline(size=10), scenario) == [
        "rank 0, epoch 0",
        "  a: 6 batches",
        "  b: 5 batches",
    ]


def test_a_run_that_was_cut_short_equals_the_whole_one():
    whole, cut = Pipeline().run(run()), Pipeline().run(run(max_batches=2, skim=4))
    assert compare.batch_difference(whole, cut) is None


def test_epochs_after_one_that_was_cut_short_are_not_compared():
    later = Pipeline(fields=lambda at, value: {"id": value + at.epoch})
    assert difference(Pipeline(), later, run(epochs=2, max_batches=2)) is None
    assert "epoch 1" in difference(Pipeline(), later, run(epochs=2, max_batches=2, skim=6))[0]


def test_values_that_print_alike_are_told_apart_by_digest():
    one, other = (Sample(0, {"": digest}, {"": "0.1"}) for digest in "ab")
    assert compare.field_difference(one, other) == ("value", "0.1 with digest a", "0.1 with digest b")
    assert compare.field_difference(Sample(0, {}, {}), Sample(0, {"x": "d"}, {})) == ("field 'x'", "(absent)", "d")


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [("abcc", "abcc", True), ("abbb", "abbb", False), ("abcd", "abyz", True), ("abcde", "abxyz", False)],
)
def test_a_field_names_samples_if_it_is_nearly_unique_and_half_recurs(ours, theirs, names):
    assert compare.id_column({"f": list(ours)}, {"f": list(theirs)}) == ("f" if names else None)


def test_a_repeat_that_pads_the_epoch_may_have_other_content():
    padded = Pipeline(by_rank([0, 2], [1, 0]), size=3, fields=lambda at, v: {"id": v, "x": (at.rank, v) == (1, 0)})
    assert compare.content_difference(padded.run(run()), padded.run(run(2)), LABELS) is None


def test_indices_into_different_datasets_do_not_name_samples():
    pipeline = Pipeline(
        lambda at, values: values[: 12 // at.ranks],
        fields=lambda at, value: {"id": value * at.ranks + at.rank},
        loader=lambda at: {"parts": [12 // at.ranks]},
    )
    assert compare.content_difference(pipeline.run(run()), pipeline.run(run(2)), LABELS) is None


@pytest.mark.parametrize(("batch", "ids"), [(2, 2), (2, 4)], ids=["one id each", "packed"])
def test_a_key_names_samples_only_if_each_has_one_id(batch, ids):
    pipeline = Pipeline(stream=True, keyed=True, fields=lambda at, value: {"id": value, "x": at.ranks})
    runs = [pipeline.run(run(ranks)) for ranks in (1, 2)]
    for each in (each for trace in runs for passes in trace.epochs for one in passes for each in one.batches):
        each.ids *= ids // batch
    name = "a sample" if ids == batch else "the sample with id 0"
    assert compare.content_difference(*runs, LABELS)[0] == f"epoch 0, {name}, field 'x'"


@pytest.mark.parametrize(
    ("changed", "length", "witness"),
    [(7, 9, ["epoch 0: 7 of 12 samples with b are new"]), (6, 9, None), (12, 5, None)],
)
def test_nameless_random_samples_differ_if_most_of_a_whole_epoch_is_new(changed, length, witness):
    noise = Noise(lambda at, value: at.workers * (value < changed))
    pipeline = Pipeline(stream=True, fields=lambda at, value: {}, noise=[noise])
    # Mostly equal samples keep `x` from naming them.
    pipeline.share = lambda at, values: [0 if value < changed else 99 for value in values]
    runs = [pipeline.run(run(1, workers, max_batches=length)) for workers in (0, 1)]
    assert compare.content_difference(*runs, LABELS) == witness


def test_a_witness_prefers_a_sample_whose_values_can_be_shown():
    pipeline = Pipeline(stream=True, fields=lambda at, value: {"id": value, "x": at.ranks})
    runs = [pipeline.run(run(ranks)) for ranks in (1, 2)]
    for fetch in runs[0].of(Fetch):
        fetch.samples = [
            each._replace(shown={"id": "four"} if each.fields["id"] == "4" else {}) for each in fetch.samples
        ]
    assert compare.content_difference(*runs, LABELS)[0] == "epoch 0, the sample with id four, field 'x'"


def test_neither_a_batchs_digest_nor_an_index_into_another_dataset_names_samples():
    table = {compare.INDEX: [0, 1], compare.BATCH: ["b"], "only here": [0, 1], "id": ["a", "b"]}
    other = {name: values for name, values in table.items() if name != "only here"}
    assert (compare.id_column(table, other), compare.id_column(table, other, by_index=False)) == (compare.INDEX, "id")


def test_skimmed_batches_are_not_compared_out_of_step():
    runs = [Pipeline().run(run(max_batches=recorded, skim=6)) for recorded in (2, 3)]
    assert compare.batch_difference(*runs) is None


def test_no_worker_is_blamed_for_a_batch_that_a_wrapper_changed():
    wrapped = Pipeline(volume=lambda at: 1)
    assert "worker" not in difference(wrapped, Pipeline(), run(1, 2))[0]
