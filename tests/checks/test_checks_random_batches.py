"""Ranks that draw each batch at random overlap only if they draw from one stream."""

from simulator import Noise, Pipeline, checked, run, whole

from repro_loader.history import events

NAME = "shard-overlap"


def drawing(start, seed=lambda at: 0):
    """Each rank draws 128 samples, from the place `start(at)` of one endless stream."""

    def of_a_script(at):
        stream = events.PassOf(events.MODEL_INPUTS, "", "", "", "")
        return [stream, events.Seeds({noise.name: str(seed(at))})]

    noise = Noise(lambda at, value: value, used=False)
    pipeline = Pipeline(lambda at, _: range(start(at), start(at) + 800), batch=8, visible=False, cut=whole)
    pipeline.noise, pipeline.extra = (noise,), of_a_script
    return checked("coverage", pipeline, run(max_batches=16), run(2, max_batches=16), ranks=(1, 2))


def test_ranks_with_seeds_of_their_own_pass():
    result = drawing(lambda at: 1000 * at.rank, seed=lambda at: at.rank)
    assert (result.passed(NAME), "draws each batch at random" in result.notes) == (True, True)
    assert "drawn at random" in result.why_unchecked("missing-samples")


def test_equal_batches_are_found_even_out_of_step():
    fact = drawing(lambda at: 16 * at.rank).only(NAME, "come from several readers")
    assert fact.witness[0] == "sample id=16 came from rank 0 (batch 2), rank 1 (batch 0)"


def test_equal_seeds_too_far_apart_to_compare_are_no_pass():
    assert "equally seeded generators" in drawing(lambda at: 1000 * at.rank).why_unchecked(NAME)
