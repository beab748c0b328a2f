"""Every kind of target, and scenarios that do not apply."""

import itertools
import os
import random
from random import uniform

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness_parts import Rows, Stream, check_named, found, judge, sharded
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Subset

from repro_loader import (
    CheckFailed,
    NotChecked,
    UsageError,
    assert_exclusive,
    assert_sharded,
    check,
    record,
    show,
)
from repro_loader.history.events import Batch
from repro_loader.history.values.digest import describe


def own_loop(env):
    loader = sharded(Rows(), env)
    for epoch in env.epochs():
        loader.sampler.set_epoch(epoch)
        yield from loader


class Doubled:
    def __init__(self, loader):
        self.loader, self.sampler = loader, loader.sampler

    def __iter__(self):
        return (batch["x"] * 2 for batch in self.loader)


def instance():
    return DataLoader(data := Rows(), 4, sampler=DistributedSampler(data, 4, 3), num_workers=5, persistent_workers=True)


KINDS = {
    "loader": lambda env: sharded(Rows(), env),
    "wrapper": lambda env: Doubled(sharded(Rows(), env)),
    "dataset": lambda env: Rows(),
    "dataset instance": Rows(),
    "stream": lambda env: Stream(lambda worker, team: range(24)[env.rank :: env.world_size][worker::team]),
    "sampler": lambda env: DistributedSampler(Rows(), env.world_size, env.rank),
    "batch sampler": lambda env: BatchSampler(DistributedSampler(Rows()), 4, False),
    "subset per rank": lambda env: DataLoader(Subset(Rows(), range(env.rank, 24, env.world_size)), 4),
    "loop": own_loop,
    "instance": instance(),
    "no argument": instance,
    "named": f"{__file__}:own_loop",
}


@pytest.mark.parametrize("target", KINDS.values(), ids=KINDS)
def test_a_correct_target_of_each_kind_is_sharded(target):
    report = judge(target, "coverage")
    assert (found(report), check_named(report, "shard-overlap").status) == ({}, "passed")


def test_an_instance_gets_the_scenarios_workers_and_ranks():
    trace = record(instance(), ranks=2, workers=2, epochs=1)
    assert {(each.rank, each.worker) for each in trace.samples} == set(itertools.product((0, 1), (0, 1)))
    assert sorted(each.sample.position for each in trace.samples) == list(range(24))


def test_a_rank_is_in_a_real_group_with_the_launchers_variables():
    def build(env):
        dist.all_reduce(total := torch.tensor(env.rank + 1))
        return [f"{total} {os.environ['LOCAL_RANK']}/{os.environ['WORLD_SIZE']} {env.shared}"]

    batches = record(build, ranks=3, epochs=1, setup=lambda: "made").of(Batch)
    assert sorted(batch.shown[""] for batch in batches) == [f"'6 {rank}/3 made'" for rank in range(3)]


def test_local_classes_reach_spawned_workers_and_follow_the_seed():
    class Point:
        def __init__(self, value):
            self.value = value

    class Local(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return Point(index + uniform(0, 1))

    def build(env):
        return sharded(Local(), env, collate_fn=list)

    forked, spawned = (record(build, workers=1, epochs=1, start=start) for start in ("fork", "forkserver"))
    assert spawned.start == "forkserver"
    assert [batch.fields for batch in spawned.of(Batch)] == [batch.fields for batch in forked.of(Batch)] != []


class Noisy(Rows):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(0)

    def __getitem__(self, index):
        local = torch.Generator().manual_seed(index)
        return (
            index,
            random.random(),
            np.random.rand(),
            torch.rand(2),
            self.own.random(),
            torch.rand(1, generator=local),
        )


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_bit_for_bit_those_of_a_plain_run(workers):
    def build():
        return DataLoader(Subset(Noisy(), range(20)), 4, shuffle=True, num_workers=workers)

    random.seed(7)
    np.random.seed(7)
    torch.manual_seed(7)
    loader = build()
    plain = [describe(batch).digest for _ in range(2) for batch in loader]
    assert [batch.digest for batch in record(build, workers=workers, seed=7).of(Batch)] == plain


def test_an_endless_stream_stops_with_a_note_and_is_judged_over_its_first_pass():
    def build(env, shard=True):
        mine = range(48)[env.rank :: env.world_size]
        stream = Stream(lambda worker, team: itertools.cycle(mine[worker::team] if shard else mine))
        return DataLoader(stream, 4, num_workers=env.num_workers)

    report = judge(build, "coverage")
    assert found(report) == {}
    assert any("endless" in note for note in report.notes)
    assert found(judge(lambda env: build(env, shard=False), "coverage")) == {"shard-overlap": "error"}


def test_a_large_dataset_is_covered_from_its_indices_without_loading():
    def build(env, seed=0):
        sampler = DistributedSampler(data := Rows(20_000), env.world_size, env.rank, seed=seed)
        return DataLoader(data, 8, sampler=sampler, num_workers=env.num_workers)

    report = judge(build, "coverage", workers=0, max_batches=4)
    assert (found(report), check_named(report, "missing-samples").status) == ({}, "passed")
    assert any("indices requested" in note for note in report.notes)
    broken = judge(lambda env: build(env, env.rank), "coverage", workers=0, max_batches=4)
    assert found(broken) == {"shard-overlap": "error"}


def test_the_harnesss_own_cut_is_no_finding_in_a_loop():
    def loop(env):
        loader = sharded(Rows(96), env, shuffle=False, persistent_workers=True)
        for _ in env.epochs():
            batches = iter(loader)
            for _ in range(len(loader)):
                yield next(batches)

    assert found(check(loop, profile="quick", max_batches=3)) == {}


def test_scenarios_that_do_not_apply_are_notes():
    def build(env):
        if env.num_workers == 1:
            env.skip("one worker is pointless")
        assert env.world_size != 2, "not on two ranks"
        return sharded(Rows(), env, prefetch_factor=4)

    report = judge(build, "coverage", ranks="1,2,3", workers="0,1,2")
    assert (found(report), check_named(report, "shard-overlap").status) == ({}, "not-checked")
    assert all(words in " ".join(report.notes) for words in ("prefetch_factor", "pointless", "not on two ranks"))


def test_a_refusal_at_every_count_is_a_crash():
    def build(env):
        raise ValueError("no data here")

    assert found(judge(build)) == {"crash": "error"}


def test_a_factor_that_the_target_ignores_is_not_checked():
    report = judge(lambda env: DataLoader(Rows(), 4), "determinism", "coverage")
    assert "env.num_workers" in check_named(report, "worker-count-dependent").reason
    assert "single-GPU" in check_named(report, "shard-overlap").reason
    assert {run["workers"] for run in report.to_json()["runs"]} == {0}


def test_a_loop_with_a_fixed_number_of_steps_is_no_overlap():
    def loop(env):
        loader = sharded(Rows(), env, shuffle=False)
        batches = (batch for _ in itertools.count() for batch in loader)
        for _ in env.epochs():
            yield from itertools.islice(batches, 6)

    assert found(judge(loop, "coverage", workers=0)) == {}


def test_an_assertion_raises_with_its_report_or_says_that_it_saw_nothing():
    with pytest.raises(CheckFailed, match="shard-overlap") as failure:
        assert_sharded(lambda env: DataLoader(Rows(), 4), ranks="1,2", workers=0)
    assert not failure.value.report.ok
    with pytest.raises(NotChecked, match="no code is marked"):
        assert_exclusive(Rows(), ranks=1, workers=0)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (42, {}, "the target is 42"),
        (lambda env: None, {}, "the target gave None"),
        (lambda env: (DataLoader([1]), DataLoader([2])), {}, "expected one loader"),
        (lambda env, path: [], {}, "must take `env` or no argument"),
        ("no_such_module:build", {}, "no module named 'no_such_module'"),
        (Rows(), {"key": "ids"}, "no field 'ids' in a batch with the fields id, x"),
        (Rows(), {"sections": "harness_parts.Rows.read"}, "cannot find"),
    ],
)
def test_misuse_is_an_error_of_its_own(target, options, message):
    with pytest.raises(UsageError, match=message):
        check(target, profile="quick", **options)


@pytest.mark.parametrize(("folder", "expected"), [("site-packages", "shard-overlap"), ("mine", "crash")])
def test_our_call_of_a_librarys_set_epoch_is_no_crash_of_the_users(folder, expected, with_one_epoch):
    build = with_one_epoch(folder)
    report = judge(build, "coverage", ranks=1)
    assert found(report) == {expected: "error"}
    assert any("set_epoch was not called" in note for note in report.notes) == (expected != "crash")


def test_show_spares_a_librarys_dataset_our_call_of_set_epoch(with_one_epoch):
    samples = show(with_one_epoch("site-packages"), step=7, ranks=1).to_json()["samples"]
    assert [each["epoch"] for each in samples] == [1] * 4
