"""The user's invariant."""

from simulator import Pipeline, checked, run

from repro_loader.history import events

NAME = "broken-invariant"


def judged_with(happened, scenario=None, invariant=bool):
    return checked("failures", Pipeline(extra=happened), scenario or run(), invariant=invariant)


def breaks(at):
    return [events.InvariantBroken(4 - at.rank, "AssertionError: one\ntwo", "test.py:3")]


def test_the_earliest_broken_batch_is_the_witness():
    fact = judged_with(breaks, run(2)).only(NAME, "fails for 2 batches of 6")
    assert (fact.witness, fact.site) == (["rank 1, epoch 0, batch 3: AssertionError: one", "two"], "test.py:3")


def test_it_passes_only_where_it_was_called():
    assert judged_with(lambda at: [events.InvariantHeld()]).passed(NAME)
    assert judged_with(lambda at: []).why_unchecked(NAME) == "no batch was loaded"
    assert judged_with(lambda at: [], invariant=None).why_unchecked(NAME) == "no invariant= was given"


def test_it_is_not_held_against_a_run_in_which_one_generator_was_reseeded():
    assert not judged_with(breaks, run(reseed=["*", "epoch"])).found
