"""Samples must not overwrite one another."""

import random

import pytest
from simulator import Pipeline, checked, run


def overwritten(at, values):
    for epoch in range(at.epoch):
        values = random.Random(epoch).choices(values, k=len(values))
    return values


def resampled(at, values):
    return random.Random(at.epoch).choices(values, k=len(values)) if at.epoch else values


def test_ever_fewer_different_samples_warn():
    result = checked("coverage", Pipeline(overwritten, size=48, stream=True), run(epochs=2))
    counts, lost = result.only("missing-samples", "has 48 samples, but ever more", "warning").witness
    assert (counts.startswith("different samples in each epoch: 48, "), counts.count(",")) == (True, 3)
    assert lost.startswith("never delivered: ")


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline(resampled, size=48, stream=True),
        Pipeline(lambda at, values: values[: 48 // (at.epoch + 1)], size=48, stream=True),
        Pipeline(overwritten, size=48),
    ],
    ids=["resampled", "shortened", "by a sampler"],
)
def test_other_ways_to_leave_samples_out_are_innocent(pipeline):
    assert not checked("coverage", pipeline, run(epochs=2)).found
