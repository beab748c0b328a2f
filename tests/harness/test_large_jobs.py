"""Replicas, ignored fields, several ids to a sample, disjoint splits and resuming."""

import time

import pytest
import torch
from harness_parts import Rows, Stream, check_named, found, judge, sharded
from torch.utils.data import DataLoader, DistributedSampler, random_split

from repro_loader import CheckFailed, assert_disjoint, reference
from repro_loader.settings.perturbations import ResumeOn


@pytest.mark.parametrize("replicas", [2, lambda rank, world_size: rank % (world_size // 2)], ids=["number", "function"])
def test_replicas_must_get_the_same_batches(replicas):
    report = judge(lambda env: sharded(Rows(), env), "coverage", replicas=replicas, workers=0)
    assert (found(report), check_named(report, "replica-mismatch").status) == ({}, "passed")
    assert {trace.scenario.ranks for trace in report.traces} == {2, 4}
    by_global_rank = judge(lambda env: DistributedSampler(Rows()), "coverage", replicas=replicas, workers=0)
    assert found(by_global_rank)["replica-mismatch"] == "error"


class Stamped(Rows):
    def __getitem__(self, index):
        return {"id": index, "meta": {"read_at": time.time_ns()}}


def test_an_ignored_field_is_left_out():
    options = {"ranks": 1, "workers": 0}
    assert found(judge(Stamped(), "determinism", **options)) == {"nondeterministic": "error"}
    assert found(judge(Stamped(), "determinism", **options, ignore="meta.read_at")) == {}


@pytest.mark.parametrize("key", ["documents", lambda batch: batch["documents"].flatten()], ids=["field", "function"])
@pytest.mark.parametrize(("stride", "expected"), [(3, {}), (1, {"shard-overlap": "error"})])
def test_a_packed_sample_has_several_ids(key, stride, expected):
    def build(env):
        mine = range(48)[stride * env.rank * 8 :][: 48 // env.world_size]
        rows = [{"documents": torch.tensor(mine[start : start + 3])} for start in range(0, len(mine), 3)]
        return DataLoader(Stream(lambda worker, team: rows), 2)

    assert found(judge(build, "coverage", key=key, workers=0)) == expected


class Augmented(Rows):
    def __getitem__(self, index):
        return index + torch.rand(2)


def split(part, own_generator):
    def build(env):
        generator = torch.Generator().manual_seed(1) if own_generator else torch.default_generator
        return sharded(random_split(Augmented(48), [32, 16], generator)[part], env)

    return build


def test_ranks_that_disagree_on_a_random_split_are_caught():
    options = {"profile": "quick", "workers": 0}
    assert assert_disjoint(split(0, True), split(1, True), **options).ok
    with pytest.raises(CheckFailed, match="disagree on the split"):
        assert_disjoint(split(0, False), split(1, False), **options)


def test_two_datasets_are_compared_by_content():
    def words(first):
        return DataLoader([f"word {number}" for number in range(first, first + 12)], 4)

    assert assert_disjoint(words(0), words(12), ranks=1, workers=0).ok
    with pytest.raises(CheckFailed, match="2 samples in common"):
        assert_disjoint(words(0), words(10), ranks=1, workers=0)


class Resumable:
    def __init__(self, slip=0, order=list, noise=lambda: 0):
        self.slip, self.order, self.noise, self.done, self.resumed = slip, order, noise, 0, False

    def __iter__(self):
        rest = self.order(range(self.done, 12)) if self.resumed else range(12)
        self.resumed = False
        for batch in DataLoader(Rows(), None, sampler=rest):
            self.done += 1
            yield batch["x"] + self.noise()
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done, self.resumed = state["done"] + self.slip, True


@pytest.mark.parametrize(
    ("fault", "severity", "words"),
    [
        ({"slip": 1}, "error", "loses 1 sample."),
        ({"slip": -1}, "error", "repeats 1 sample."),
        ({"order": lambda rest: rest[::-1]}, "error", "another order"),
        ({"noise": lambda: torch.rand(())}, "warning", "other random augmentation"),
    ],
)
def test_a_bad_resume_says_what_went_wrong(fault, severity, words):
    (finding,) = judge(lambda env: Resumable(**fault), "resume", ranks=1, workers=0).findings
    assert (finding.name, finding.severity, words in finding.message) == ("resume-mismatch", severity, True)


def test_a_good_resume_passes_at_every_kind_of_point():
    report = judge(lambda env: Resumable(), "resume", ranks=1, workers=0, profile="standard")
    assert (found(report), check_named(report, "resume-mismatch").status) == ({}, "passed")
    points = {trace.scenario.resume_points for trace in report.traces}
    assert points == {(), ((0, 4),), ((0, 4), (0, 5)), ((0, 12),), ((0, -1),), ((1, 6),)}


@pytest.mark.parametrize(("slip", "expected"), [(0, {}), (1, {"resume-mismatch": "error"})])
def test_a_loop_that_reads_resume_at_is_resumed(slip, expected):
    def loop(env):
        for epoch in env.epochs():
            first = env.resume_at.batch + slip if env.resume_at and env.resume_at.epoch == epoch else 0
            yield from range(first, 12)

    report = judge(loop, "resume", ranks=1, workers=0, profile="standard")
    assert (found(report), check_named(report, "resume-mismatch").status != "not-checked") == (expected, True)


def test_resuming_on_another_rank_count():
    def build(env):
        return DataLoader(data := Rows(48), 2, sampler=reference.ElasticSampler(data, seed=env.seed))

    report = judge(build, "resume", ranks=2, workers=0, resume_ranks=3)
    assert found(report) == {}
    assert any(trace.completed and trace.scenario.get(ResumeOn) == ResumeOn(3, 0) for trace in report.traces)

    def naive(env):
        class Skipping(DistributedSampler):
            skip = 0

            def __iter__(self):
                skip, self.skip = self.skip, 0
                return iter(list(super().__iter__())[skip:])

            def state_dict(self, consumed):
                return consumed

            def load_state_dict(self, consumed):
                self.skip = consumed

        return Skipping(Rows(48))

    assert "on 3 ranks" in judge(naive, "resume", ranks=2, workers=0, resume_ranks=3).findings[0].message
