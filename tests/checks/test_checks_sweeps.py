"""What is special to long epochs, which are judged from the ids of their samples."""

import pytest
from simulator import Noise, Pipeline, by_rank, checked, run

NAMES = ("shard-overlap", "missing-samples")
BROKEN = by_rank([0, 1, 2], [1, 2, 3])


def swept(pipeline, *scenarios, **length):
    runs = [each.but(max_batches=1, sweep=True, **length) for each in scenarios or (run(), run(2))]
    return checked("coverage", pipeline, *runs, seeding="same")


def test_the_report_says_when_only_indices_were_swept():
    assert "indices requested, contents not checked." in swept(Pipeline()).notes
    assert "contents not checked" not in swept(Pipeline(), skim=6).notes


@pytest.mark.parametrize(
    ("kind", "witness"),
    [
        (
            "index",
            [*(f"sample {n} came from rank 0, rank 1" for n in (1, 2)), "never delivered: 4, 5, 6, 7, 8, 9, 10, 11"],
        ),
        ("hashed key", ["one sample came from rank 0, rank 1"]),
    ],
)
def test_a_witness_shows_ids_unless_they_are_digests(kind, witness):
    result = swept(Pipeline(BROKEN, sweep_kind=kind))
    assert result.only("shard-overlap", "Epoch 0 has 2 repeats and misses 8 of 12 samples.").witness == witness


def test_the_workers_of_a_stream_are_readers_of_their_own():
    fact = swept(Pipeline(lambda at, values: values, stream=True, keyed=True), run(), run(1, 2)).only("shard-overlap")
    assert fact.witness[0] == "sample 0 came from rank 0 worker 0, rank 0 worker 1"


def test_each_epoch_is_held_against_the_same_epoch_of_the_smallest_run():
    growing = Pipeline(lambda at, values: values[at.rank : 11 + at.epoch : at.ranks], stream=True, keyed=True)
    runs = [run(ranks, epochs=epochs, max_batches=1, sweep=True) for ranks, epochs in ((1, 2), (2, 2), (3, 1))]
    assert checked("coverage", growing, *runs, coverage="exact").passed(*NAMES)
    assert swept(Pipeline(), run(epochs=2), run(2, epochs=3)).passed(*NAMES)


def test_a_short_run_for_another_purpose_does_not_spoil_a_sweep():
    assert checked("coverage", Pipeline(), run(max_batches=1, sweep=True), run(2, max_batches=1)).passed(*NAMES)


def test_a_run_short_enough_to_be_recorded_is_judged_too():
    runs = run(max_batches=4, sweep=True), run(2, max_batches=4, sweep=True)
    checked("coverage", Pipeline(BROKEN), *runs, seeding="same").only("shard-overlap")


def test_indices_into_different_datasets_are_not_compared_but_keys_are():
    def layout(at):
        return {"parts": [12 // at.ranks]}

    assert "the dataset differs between ranks" in swept(Pipeline(loader=layout)).why_unchecked(*NAMES)
    assert swept(Pipeline(loader=layout, keyed=True)).passed(*NAMES)


def test_ids_behind_a_wrapper_that_keeps_another_share_are_not_trusted():
    assert "cannot be told apart" in swept(Pipeline(volume=lambda at: at.ranks)).why_unchecked(*NAMES)


def test_a_stream_of_random_batches_cannot_even_be_counted():
    noise = [Noise(lambda at, value: at.rank)]
    pipeline = Pipeline(stream=True, noise=noise, loader=lambda at: {"batch_size": None})
    assert "makes its own random batches" in swept(pipeline).why_unchecked(*NAMES)


@pytest.mark.parametrize(("new", "by_count"), [(1, False), (2, True)])
def test_contents_count_as_random_once_a_batch_of_them_is_new(new, by_count):
    pipeline = Pipeline(stream=True, fields=lambda at, value: {"id": value, "x": at.epoch * (value < new)})
    assert ("only counts" in swept(pipeline, run(epochs=2)).notes) == by_count


def test_a_readers_several_lists_are_joined():
    split = Pipeline(stream=True, keyed=True, loader=lambda at: {"stream": False})
    assert swept(split, run(), run(1, 2)).passed(*NAMES)


def test_keys_are_not_counted_against_the_datasets_length():
    packed = Pipeline(keyed=True, loader=lambda at: {"size": 13})
    assert checked("coverage", packed, run(max_batches=1, sweep=True), coverage="exact").passed(*NAMES)
