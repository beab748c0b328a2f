"""No few samples may fill the stream."""

import random

import pytest
from simulator import Pipeline, checked, run, whole

NAME = "dominant-sample"


def drawn_by(weight, **others):
    def share(at, values):
        return random.Random(at.epoch).choices(values, list(map(weight, values)), k=len(values))

    return checked("quality", Pipeline(share, size=300, batch=4, **others), run(epochs=2))


def test_a_sampler_that_draws_only_two_samples_warns():
    fact = drawn_by(lambda value: value < 2).only(NAME, "100% of the stream is made up of 2 samples", "warning")
    assert (fact.witness[0].startswith("sample "), fact.witness[-1]) == (True, "no other comes")


@pytest.mark.parametrize("weight", [lambda value: 1, lambda value: 1 / (1 + value)], ids=["even", "falling"])
def test_weights_that_fall_off_by_degrees_pass(weight):
    assert drawn_by(weight).passed(NAME)


def test_a_rare_class_may_be_lifted_to_the_share_of_the_others():
    def weight(value):
        return 99 if value < 3 else 1

    assert drawn_by(weight, fields=lambda at, value: {"id": value, "label": int(value < 3)}).found == {}
    drawn_by(weight, fields=lambda at, value: {"id": value, "label": value % 2}).only(NAME, severity="warning")


@pytest.mark.parametrize(("blank", "found"), [("image", {NAME: "warning"}), ("mask", {})])
def test_one_blank_input_among_many_warns_and_a_blank_mask_does_not(blank, found):
    def fields(at, value):
        return {"id": value, **{path: [0 if path == blank and value % 5 == 0 else value] for path in ("image", "mask")}}

    assert checked("quality", Pipeline(size=200, fields=fields, visible=False, cut=whole), run()).found == found


def test_a_few_labels_are_no_samples():
    answers = Pipeline(size=200, stream=True, fields=lambda at, value: {"": int(value % 10 == 0)})
    result = checked("quality", answers, run())
    assert (result.found, result.verdict.checks[NAME].applies) == ({}, False)
