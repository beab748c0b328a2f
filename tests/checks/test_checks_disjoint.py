"""Two pipelines, such as training and validation, with no sample in common."""

import pytest
from simulator import Noise, Pipeline, compared, run

NAME = "shard-overlap"
SWEPT = run(max_batches=2, sweep=True)
RANDOM = {"noise": [Noise(lambda at, value: at.epoch)], "fields": lambda at, value: {}}


def part(values, **others):
    return Pipeline(lambda at, _: values, **{"loader": lambda at: {"size": len(values)}, **others})


@pytest.mark.parametrize(
    ("layout", "name"),
    [({}, "7"), ({"keyed": True, "stream": True, **RANDOM}, "7"), ({"stream": True}, "id=7"), (RANDOM, "7")],
    ids=["index", "key", "content", "index of random samples"],
)
def test_one_common_sample_fails(layout, name):
    assert compared(part(range(8), **layout), part(range(8, 12), **layout), run(epochs=2)).passed(NAME)
    fact = compared(part(range(8), **layout), part(range(7, 12), **layout), run(epochs=2)).only(NAME)
    assert fact.message == "The two pipelines have 1 sample in common."
    assert fact.witness == [f"sample {name} is in the first on rank 0 (batch 3) and in the second on rank 0 (batch 0)"]


def test_a_split_that_follows_each_ranks_seed_says_so():
    train = Pipeline(lambda at, values: values[:6], shuffle=lambda at: at.rank)
    held_out = Pipeline(lambda at, values: values[6:], shuffle=lambda at: at.rank)
    assert len(compared(train, held_out, run(2, seeding="per-rank")).only(NAME, "disagree on the split").witness) == 3


@pytest.mark.parametrize("length", [12, 4], ids=["read whole", "read in part"])
def test_equal_indices_into_different_datasets_are_no_overlap(length):
    other = part(range(length), fields=lambda at, value: {"id": 100 + value})
    assert compared(part(range(length)), other).passed(NAME)


@pytest.mark.parametrize(
    ("layout", "scenario", "reason"),
    [
        ({}, run(epochs=0), "no scenario ran for both pipelines"),
        ({"visible": False, **RANDOM}, run(epochs=2), "no stable field in common"),
        ({"stream": True, **RANDOM}, run(epochs=2), "no stable field in common"),
        ({"stream": True, "fields": lambda at, value: {"label": value % 2}}, run(), "no stable field in common"),
        ({}, run(max_batches=2), "only a prefix"),
    ],
)
def test_what_cannot_be_compared_is_not_checked(layout, scenario, reason):
    assert reason in compared(part(range(8), **layout), part(range(8, 12), **layout), scenario).why_unchecked(NAME)


def test_a_long_epoch_is_compared_with_a_short_one():
    assert compared(part(range(1, 9)), part([0, 9]), SWEPT).passed(NAME)
    assert compared(part([8, 9]), part(range(9)), SWEPT).only(NAME).witness[0].startswith("sample 8 is in the first")


def test_two_long_datasets_of_one_length_are_not_compared_by_index():
    other = part(range(12), fields=lambda at, value: {"id": 100 + value})
    assert "only a prefix" in compared(part(range(12)), other, SWEPT).why_unchecked(NAME)


@pytest.mark.parametrize(("read", "by_index"), [(9, True), (10, False)])
def test_two_pipelines_that_read_all_but_a_tail_are_not_halves_of_one_dataset(read, by_index):
    result = compared(part(range(read), **RANDOM), part(range(read), **RANDOM), run(epochs=2))
    assert result.only(NAME) if by_index else "pass key=" in result.why_unchecked(NAME)


def test_a_pipeline_that_delivers_nothing_proves_nothing():
    assert "pass key=" in compared(part([0], stream=True), part([], stream=True)).why_unchecked(NAME)
    assert compared(part([0], stream=True), part([1], stream=True)).passed(NAME)


def test_a_sampler_cannot_be_compared_with_a_loader():
    sampler = part(range(8), keyed=True, visible=False, built={"kind": "sampler"})
    for sides in ((sampler, part(range(8))), (part(range(8)), sampler)):
        assert "only one of the two is a sampler" in compared(*sides).why_unchecked(NAME)


@pytest.mark.parametrize("layout", [{}, {"keyed": True}, {"stream": True}], ids=["index", "key", "content"])
def test_long_epochs_are_compared_whole(layout):
    first = part(range(8), size=14, **layout)
    assert compared(first, part(range(8, 14), size=14, **layout), SWEPT, run(2, max_batches=1)).passed(NAME)
    compared(first, part(range(6, 12), size=14, **layout), SWEPT).only(NAME, "2 samples")


def test_single_gpu_pipelines_are_compared_though_every_rank_repeats_them():
    first, second = part(range(12)), part(range(12), fields=lambda at, value: {"id": 100 + value})
    assert compared(first, second, run(epochs=2), run(2, epochs=2)).passed(NAME)
