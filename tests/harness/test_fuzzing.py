import functools
import math
import operator
from typing import Annotated, Literal

import hypothesis
import pytest
import torch
from annotated_types import Gt, Interval, MultipleOf
from harness_parts import Rows, found, sharded
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from torch.utils.data import Sampler

from repro_loader import Scenario, UsageError, reference, strategies
from repro_loader.api import check, fuzz
from repro_loader.launch.targets.signatures import describe_parameters
from repro_loader.search.replaying import replay
from repro_loader.settings.perturbations import Habit


@pytest.fixture(autouse=True)
def database():
    settings.register_profile("before fuzzing", settings.default)
    settings.register_profile("fuzzing", database=InMemoryExampleDatabase(), derandomize=False)
    settings.load_profile("fuzzing")
    yield settings().database
    settings.load_profile("before fuzzing")


class NaiveMixedBatch(Sampler):
    """Splits the ranks among datasets by ratio. Each of its three faults can be switched on alone."""

    def __init__(self, lengths, ratios, env, fault):
        total = functools.reduce(operator.add, ratios)  # from Python 3.12, `sum` corrects its own rounding
        assert total == 1 if fault == "sum" else math.isclose(total, 1)
        shares = [math.ceil(ratio * env.world_size) for ratio in ratios]
        while fault != "rounding" and sum(shares) > env.world_size:
            shares[shares.index(max(shares))] -= 1
        dataset, seat = [(number, seat) for number, share in enumerate(shares) for seat in range(share)][env.rank]
        steps = min(math.ceil(length / share) for length, share in zip(lengths, shares, strict=True))
        indices = [sum(lengths[:dataset]) + index for index in range(lengths[dataset])]
        padded = indices * (2 if fault == "padding" else env.world_size)
        self.mine = padded[: steps * shares[dataset]][seat :: shares[dataset]]

    def __iter__(self):
        return iter(self.mine)


RATIOS = st.sampled_from([(1.0,), (0.5, 0.5), (0.5, 0.25, 0.25), (0.7, 0.2, 0.1)])


def mixture(make):
    def build(env, length, ratios):
        hypothesis.assume(env.world_size >= len(ratios))
        data = torch.utils.data.ConcatDataset([Rows(length) for _ in ratios])
        return torch.utils.data.DataLoader(data, sampler=make(data, length, ratios, env))

    return build


@pytest.mark.parametrize(
    ("fault", "name", "ranks", "params"),
    [
        ("padding", "uneven-ranks", 3, {"length": 1, "ratios": (1.0,)}),
        ("sum", "crash", 3, {"length": 1, "ratios": (0.7, 0.2, 0.1)}),
        ("rounding", "missing-samples", 3, {"ratios": (0.5, 0.25, 0.25)}),
    ],
)
@pytest.mark.slow
def test_each_fault_of_a_naive_mixed_batch_sampler_is_found_and_shrunk(fault, name, ranks, params):
    build = mixture(lambda data, length, ratios, env: NaiveMixedBatch([length] * len(ratios), ratios, env, fault))
    (finding,) = fuzz(
        build, length=st.integers(1, 40), ratios=RATIOS, coverage="any", virtual_ranks=range(1, 17)
    ).findings
    assert (finding.name, finding.scenario.ranks) == (name, ranks)
    assert params.items() <= dict(finding.scenario.params).items()


@pytest.mark.slow
def test_the_reference_sampler_survives_the_same_search():
    def make(data, length, ratios, env):
        try:
            return reference.MixedBatchDistributedSampler(data, ratios, env.world_size, env.rank, shuffle=False)
        except ValueError as error:  # it refuses a split that would starve a dataset
            env.skip(str(error))

    report = fuzz(
        mixture(make),
        length=st.integers(1, 40),
        ratios=RATIOS,
        coverage="any",
        virtual_ranks=range(1, 17),
        examples=150,
    )
    assert found(report) == {}
    assert "Tried 150 examples; the ranks were virtual." in report.notes


def squeezed(samples):
    return torch.stack([sample["x"] for sample in samples]).squeeze()[:, 0]


def last_batch_of_one(env, length: Annotated[int, Interval(ge=2, le=40)] = 24, name: str = "kept"):
    assert name == "kept"
    return sharded(Rows(length), env, collate_fn=squeezed)


def test_a_failure_is_shrunk_replayed_pasted_and_tried_first(repro):
    (finding,) = fuzz(last_batch_of_one, seconds=120).findings
    assert (finding.scenario.ranks, finding.scenario.workers, finding.scenario.params) == (1, 0, (("length", 5),))
    assert found(replay(finding.replay)) == {"crash": "error"}
    exec(finding.regression_test, namespace := {})
    with pytest.raises(AssertionError, match="IndexError"):
        namespace["test_regression"](repro)
    assert fuzz(last_batch_of_one, examples=1).findings[0].scenario == finding.scenario


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order came with torch 2.6")
def test_a_race_is_reported_with_its_rate_and_the_budget_holds():
    report = fuzz(lambda env: sharded(Rows(48), env, in_order=False), ranks=1, workers=2, strict=True, examples=40)
    assert found(report) == {"timing-dependent": "error"}
    assert int(report.notes[0].split()[1]) <= 40
    assert "it recurred in" in report.findings[0].witness[-1]


@pytest.mark.slow
def test_a_correct_loader_survives_loop_habits():
    report = fuzz(lambda env, length: sharded(Rows(length), env), length=strategies.awkward_sizes(1, 30), examples=8)
    assert found(report) == {}
    for habit in ("break", "stray-next"):
        assert check(lambda env: sharded(Rows(), env), scenario=Scenario(2, 1).plus(Habit(habit)), strict=True).ok


class KeepsItsPlace(Sampler):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield self.position - 1
        self.position = 0


def test_state_that_an_early_break_leaves_behind_is_found():
    assert found(check(lambda env: KeepsItsPlace(), scenario=Scenario().plus(Habit("break")))) == {
        "missing-samples": "error"
    }


@settings(max_examples=4, derandomize=True, database=None)
@given(strategies.scenarios(ranks=st.integers(1, 2), workers=st.integers(0, 1)), strategies.awkward_sizes(1, 20))
def test_strategies_work_under_given_with_the_fixture(repro, scenario, length):
    assert repro.assert_sharded(lambda env: sharded(Rows(length), env), scenario=scenario).traces


def test_annotations_say_what_is_drawn():
    def build(env, a: "Annotated[int, Gt(2), MultipleOf(4)]", b: bool, c: Literal["x", 2], d: "Absent" = 0): ...  # noqa: F821

    drawable = describe_parameters(build).drawable
    assert drawable == {"a": {"ge": 3, "multiple_of": 4}, "b": {"choices": [False, True]}, "c": {"choices": ["x", 2]}}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": st.integers()}, "no parameter 'size'; it has length, name"),
        ({"length": st.builds(object)}, "token cannot hold"),
        ({"examples": 0}, "examples: expected"),
    ],
)
def test_misuse_is_named(keywords, message):
    with pytest.raises(UsageError, match=message):
        fuzz(last_batch_of_one, **keywords)


@pytest.mark.parametrize(("folder", "expected"), [("site-packages", {}), ("mine", {"crash": "error"})])
def test_our_call_of_a_librarys_set_epoch_is_no_crash_of_the_users(folder, expected, with_one_epoch):
    assert found(fuzz(with_one_epoch(folder), ranks=1, workers=0, examples=2)) == expected
