"""Sources must come in the declared shares, and in the same ones at any counts."""

import random

import pytest
from simulator import Pipeline, checked, judged, run, trace

from repro_loader.errors import UsageError
from repro_loader.history import events

NAME = "skewed-mixture"
SHARES = {"web": 0.75, "code": 0.25}


def declared(labels, field="source"):
    happened = [events.DeclaredMixture(field, SHARES), *Pipeline().events(run())]
    next(each for each in happened if isinstance(each, events.Batch)).labels = labels
    return judged("coverage", trace(happened), mixture={field: SHARES} if field else (0.75, 0.25))


def drawn(web, count):
    return random.Random(0).choices(["web", "code"], [web, 1 - web], k=count)


def test_shares_that_depart_from_the_declared_ones_fail():
    fact = declared(["web", "code"] * 500).only(NAME, "The shares of 1000 samples depart")
    assert fact.witness == ["web: 50% instead of 75%", "code: 50% instead of 25%"]


def test_shares_pass_if_they_are_exact_or_many_were_drawn():
    assert declared(["web", "web", "web", "code"]).passed(NAME)
    assert declared(drawn(0.75, 1000)).passed(NAME)
    assert "too few independent samples" in declared(["web", "code"] * 4).why_unchecked(NAME)


@pytest.mark.parametrize(
    ("labels", "field", "words"),
    [
        ([], "source", "no field 'source'"),
        (["a", "b"], "source", "they have a, b"),
        ([], None, "the dataset is none"),
    ],
)
def test_a_mixture_that_does_not_apply_is_refused(labels, field, words):
    with pytest.raises(UsageError, match=words):
        declared(labels, field)


def undeclared(web):
    def share(at, values):
        own = random.Random(at.rank)
        return [2 * own.randrange(10**6) + (own.random() < web(at)) for _ in values[:: at.ranks]]

    pipeline = Pipeline(share, 1000, 50, stream=True, fields=lambda at, value: {"id": value, "web": value % 2})
    return checked("coverage", pipeline, run(), run(2), coverage="any")


def test_with_nothing_declared_shares_must_not_change_with_the_counts():
    assert undeclared(lambda at: 0.75).passed(NAME)
    fact = undeclared(lambda at: 0.75 / at.ranks).only(NAME, "change with the rank count", "warning")
    assert fact.witness[0].startswith("field 'web' = ")
    assert "no classes could be compared" in checked("coverage", Pipeline(), run(), run(2)).why_unchecked(NAME)
