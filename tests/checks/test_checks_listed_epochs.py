"""What is special to long epochs, which are judged from the ids of their samples."""

from simulator import Pipeline, by_rank, checked, run

NAMES = ("shard-overlap", "missing-samples")
BROKEN = by_rank([0, 1, 2], [1, 2, 3])


def swept(pipeline, *scenarios, **length):
    runs = [each.but(max_batches=1, sweep=True, **length) for each in scenarios or (run(), run(2))]
    return checked("coverage", pipeline, *runs, seeding="same")


def test_the_report_says_when_only_indices_were_swept():
    assert "indices requested, contents not checked." in swept(Pipeline()).notes
    assert "contents not checked" not in swept(Pipeline(), skim=6).notes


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

    assert "only a prefix" in swept(Pipeline(loader=layout)).why_unchecked(*NAMES)
    assert swept(Pipeline(loader=layout, keyed=True)).passed(*NAMES)


def test_keys_are_not_counted_against_the_datasets_length():
    packed = Pipeline(keyed=True, loader=lambda at: {"size": 13})
    assert checked("coverage", packed, run(max_batches=1, sweep=True), coverage="exact").found == {}


def test_a_witness_says_who_would_deliver_an_index_and_when():
    fact = swept(Pipeline(BROKEN)).only("shard-overlap", "2 deliveries are repeats, and 8 never come.")
    assert fact.witness[0] == "sample 1 came from rank 0 (batch 0), rank 1 (batch 0)"
    assert fact.witness[-1] == "never delivered: 4, 5, 6, 7, 8, 9, 10, 11"
