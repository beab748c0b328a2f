"""Ranks on several nodes, and on two hash seeds."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from harness_parts import Rows, check_named, found, judge, sharded
from torch.utils.data import DataLoader, DistributedSampler

from repro_loader import UsageError, check
from repro_loader.search.replaying import replay
from repro_loader.settings.perturbations import MixHashSeeds

NAMES = [f"scan{number}.png" for number in range(48)]


def test_each_node_has_its_own_variables_and_temporary_folder(repro):
    def look(env):
        variables = [int(os.environ[name]) for name in ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        return [env.node_rank, env.local_rank, env.local_world_size], variables, tempfile.gettempdir()

    places, variables, folders = zip(*repro.run(look, ranks=4, nodes=2), strict=True)
    assert places == variables == ([0, 0, 2], [0, 1, 2], [1, 0, 2], [1, 1, 2])
    assert folders[0] == folders[1] != folders[2] == folders[3]


def by_node_and_local_rank(env):
    return DistributedSampler(Rows(48), env.world_size, env.node_rank + env.local_rank)


def test_a_fault_on_several_nodes_is_a_warning_until_they_are_asked_for():
    report = judge(by_node_and_local_rank, "coverage", profile="standard", workers=0)
    assert (found(report), report.findings[0].scenario.nodes) == ({"shard-overlap": "warning"}, 2)
    assert found(replay(report.findings[0].replay, [by_node_and_local_rank])) == {"shard-overlap": "warning"}
    assert found(judge(by_node_and_local_rank, "coverage", workers=0, nodes=2)) == {"shard-overlap": "error"}
    assert found(check(by_node_and_local_rank, virtual_ranks=16, nodes=4)) == {"shard-overlap": "error"}


@pytest.mark.parametrize(("variable", "expected"), [("RANK", {"wrong-pin-device": "error"}), ("LOCAL_RANK", {})])
def test_each_node_numbers_its_devices_from_zero(variable, expected):
    def loop(env):
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ[variable]))
        yield from sharded(Rows(), env, pin_memory=True)

    report = judge(loop, "devices", workers=0, nodes=2, ranks=4)
    assert found(report) == expected
    assert expected or check_named(report, "wrong-pin-device").status == "passed"


@pytest.mark.parametrize("options", [{"ranks": 3, "nodes": 2}, {"ranks": 1, "nodes": 2}])
def test_ranks_must_fill_the_nodes(options):
    with pytest.raises(UsageError, match="nodes"):
        check(Rows(), **options)


def from_a_set(env):
    return DataLoader(list(set(NAMES))[env.rank :: env.world_size], 4)


def test_ranks_have_two_hash_seeds_unless_the_user_has_set_one(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (finding,) = judge(from_a_set, "coverage", workers=0).findings
    assert (finding.name, "hash seed" in finding.fix) == ("shard-overlap", True)
    assert found(replay(finding.replay, [from_a_set])) == {"shard-overlap": "error"}
    assert found(judge(from_a_set, "coverage", workers=0, setup=lambda: None)) == {}
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert found(judge(from_a_set, "coverage", workers=0)) == {}


def test_ranks_on_two_hash_seeds_share_one_group_and_one_lock(monkeypatch):
    def agreed(env):
        with env.lock("order"):
            order = [list(set(NAMES))]
        dist.broadcast_object_list(order)
        return DataLoader(order[0][env.rank :: env.world_size], 4)

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    report = judge(agreed, "coverage", workers=0)
    assert (found(report), check_named(report, "shard-overlap").status) == ({}, "passed")
    assert any(trace.scenario.has(MixHashSeeds) and trace.completed for trace in report.traces)


def test_a_crash_on_one_hash_seed_ends_the_ranks_of_the_other(monkeypatch):
    def build(env):
        if os.environ["PYTHONHASHSEED"] != "1":
            raise KeyError("class 3")
        dist.barrier()
        return sharded(Rows(), env)

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    report = judge(build, "coverage", workers=0, seeding="same")
    assert (found(report), "class 3" in report.findings[0].message) == ({"crash": "error"}, True)
