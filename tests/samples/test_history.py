"""A history is stored without pickle, and is judged alike when it is read back."""

import pickle
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from benchmarks.generated.histories import history_of
from benchmarks.generated.recipes import Recipe
from repro_loader import Scenario, UsageError
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.checks.outcomes import Violated
from repro_loader.checks.registry import checks_of
from repro_loader.history import events
from repro_loader.history.storage import History, decode_history, encode_history
from repro_loader.history.trace import Trace
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Delays, FollowSamples, Join, ReadTwice, Rerun, Reseed


def read_back(history):
    return decode_history(encode_history(history))


@pytest.mark.parametrize("packs", [False, True])
def test_a_stored_history_gives_the_same_verdict(packs):
    recipe = Recipe("stream", 100, False, True, "strided", "pad", packs, "padded", 2, False, "seed-per-rank")
    histories = [history_of(recipe, Scenario(ranks)) for ranks in (1, 2)]

    def violations(traces):
        said = judge(Evidence(Options(seeding="same"), traces), checks_of(["coverage"]))
        return [(each.name, each.message, each.witness) for each in said if isinstance(each, Violated)]

    assert violations([Trace(read_back(each)) for each in histories]) == violations(map(Trace, histories)) != []


def test_numpys_numbers_and_a_file_name_that_is_no_text_are_stored():
    scenario = Scenario(params=(("size", 5),)).plus(Delays("jitter", 3))
    history = read_back(History(scenario, [events.EpochStart(np.int64(1), 4), events.Ignored("caf\udce9")]))
    assert (history.scenario, history.events) == (scenario, [events.EpochStart(1, 4), events.Ignored("caf\\udce9")])


def test_another_version_damage_and_a_pickle_are_clear_errors():
    whole = encode_history(History(Scenario(), [events.EpochStart(0, 4)]))
    with pytest.raises(UsageError, match="has version 9"):
        decode_history(msgspec.msgpack.encode({"version": 9}))
    for encoded in (whole[:-5], b"", whole.replace(b"EpochStart", b"EpochStork"), pickle.dumps(SimpleNamespace())):
        with pytest.raises(UsageError, match="no history of repro-loader, or it is damaged"):
            decode_history(encoded)


@pytest.mark.parametrize(
    ("stored", "perturbations"),
    [
        ({"experiment": "late-nudge", "generator": "torch"}, [Reseed("torch", "drawn")]),
        (
            {"experiment": "group", "joined": ["reread", "closeup"], "attempt": 1},
            [Join(), ReadTwice(), FollowSamples(), Rerun()],
        ),
    ],
)
def test_the_experiments_of_a_released_token_become_perturbations(stored, perturbations):
    scenario = Scenario.from_json({"ranks": 2, **stored})
    assert scenario == Scenario(2).plus(*perturbations) == Scenario.from_json(scenario.to_json())
