"""A cache must not keep what a random `__getitem__` gave."""

import pytest
from simulator import Noise, Pipeline, checked, judged, run

from repro_loader.history import events

NAME = "repeated-epoch"
FRESH = Noise(lambda at, value: (at.epoch, at.step))


def after_a_build(calls, indices, noise=(), getter="cache.py:1"):
    read = events.Read(0, [], {}, {getter}, {}, {}, [], 1)
    pipeline = Pipeline(size=40, noise=noise, extra=lambda at: [events.Prefilled("data.py:5", calls, indices), read])
    return judged("randomness", pipeline.run(run(follow_samples=True)))


@pytest.mark.parametrize("noise", [(), (FRESH,)])
def test_a_dataset_that_draws_only_in_the_build_warns(noise):
    fact = after_a_build(40, 40, noise).only(NAME, "while the pipeline is built", "warning")
    assert (fact.witness, fact.site) == (["it is called for 40 samples before the first epoch"], "data.py:5")


def test_a_look_at_the_data_a_pass_for_statistics_and_several_views_are_innocent():
    assert not after_a_build(19, 19).found
    assert not after_a_build(40, 40, (FRESH,), getter="data.py:5").found
    assert not after_a_build(80, 40, (FRESH,)).found


class Caching(Pipeline):
    def run(self, scenario, replicas=1):
        trace = super().run(scenario, replicas)
        for fetch in (each for each in trace.of(events.Fetch) if trace.epoch_of(each)):
            fetch.draws.clear()
        return trace


@pytest.mark.parametrize("used", [True, False])
def test_draws_that_the_first_epoch_alone_makes_warn_if_they_shape_the_samples(used):
    result = checked("randomness", Caching(noise=(Noise(lambda at, value: at.step, used=used),)), run(epochs=2))
    assert result.only(NAME, "Epoch 1 draws nothing", "warning").site == "data.py:7" if used else not result.found
