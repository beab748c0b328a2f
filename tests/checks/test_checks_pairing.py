"""Generators within one sample: a rewind must reach the one that draws, and twins must not shape one field."""

import pytest
from simulator import Noise, Pipeline, checked, judged, run, trace

from repro_loader.history import events
from repro_loader.settings.perturbations import LATER_TWINS

NAME = "unpaired-augmentation"
PYTHON, TORCH = ("global random", 1), ("global torch", 2)


def move(kind, generator, before, after):
    return events.Move(kind, *generator, before, after, "data.py:4")


def closeup(*moves):
    samples = [events.Moves(5, list(moves)), events.Moves(6, [])]
    return judged("quality", trace(samples, run(follow_samples=True)))


SEED, SEED_AGAIN = move("seed", PYTHON, "a", "s"), move("seed", PYTHON, "s", "s")
DRAW, DRAW_AGAIN = move("draw", TORCH, "t", "u"), move("draw", TORCH, "u", "v")


@pytest.mark.parametrize(
    "moves", [[SEED, DRAW, SEED_AGAIN, DRAW_AGAIN], [DRAW, move("restore", PYTHON, "a", "a"), DRAW_AGAIN]]
)
def test_a_rewind_of_a_generator_that_does_not_draw_warns(moves):
    fact = closeup(*moves).only(NAME, "the draws come from the global torch generator", "warning")
    assert fact.witness[0].startswith("sample 5: the global random generator draws nothing")
    assert (fact.witness[1], fact.site) == ("this happens in 1 of the first 2 samples", "data.py:4")


@pytest.mark.parametrize(
    "moves",
    [
        [SEED, move("seed", TORCH, "x", "t"), DRAW, SEED_AGAIN, move("seed", TORCH, "u", "t"), DRAW],
        [SEED, DRAW, move("seed", PYTHON, "s", "other"), DRAW_AGAIN],
        [DRAW, SEED, SEED_AGAIN, DRAW_AGAIN],
        [SEED, DRAW, SEED_AGAIN],
    ],
    ids=["both rewound", "another seed", "no draw between", "no draw after"],
)
def test_other_uses_of_seeds_pass(moves):
    assert closeup(*moves).passed(NAME)


def test_with_no_samples_nothing_is_checked():
    assert judged("quality", trace()).why_unchecked(NAME) == "no DataLoader loaded samples one by one"


class WithTwins(Pipeline):
    """Each draw is made by a second generator too."""

    def events(self, scenario):
        happened = super().events(scenario)
        for fetch in (each for each in happened if isinstance(each, events.Fetch)):
            fetch.draws += [each._replace(generator="random.Random made at b.py:2", instance=1) for each in fetch.draws]
        return happened


@pytest.mark.parametrize("field", ["x", "mask"])
def test_twin_generators_warn_only_where_both_change_one_field(field):
    noise = Noise(lambda at, value: (at.seed, at.epoch, at.step))
    pipeline = WithTwins(noise=(noise,), fields=lambda at, value: {"id": value, field: at.is_reseeded(LATER_TWINS)})
    result = checked("randomness", pipeline, run())
    if field == "mask":
        assert result.passed("duplicate-randomness")
    else:
        fact = result.only("duplicate-randomness", "for one sample", "warning")
        assert (fact.witness[0].endswith("both change field 'x'"), fact.site) == (True, "b.py:2")
