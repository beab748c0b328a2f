"""Everything that users may rely on. A change here is a change of the interface."""

import dataclasses
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
from pytest_repro_loader import plugin
from pytest_repro_loader.fixture import Repro

import repro_loader
from repro_loader import reference, strategies, testing
from repro_loader.settings.config import tomllib
from repro_loader.settings.options import flags

ROOT = Path(__file__).parents[1]
ASSERTIONS = "assert_deterministic assert_disjoint assert_exclusive assert_pinned assert_sharded"
EXPORTS = {
    repro_loader: "CheckFailed Env Finding HarnessError NotChecked Report ReproLoaderError Scenario Trace UsageError "
    f"{ASSERTIONS} attach check diff fuzz record save_recording section show",
    reference: "DispatchPolicy DistributedSampler ElasticSampler FixedWorkerLoader LockedDataset "
    "MixedBatchDistributedSampler Mixture PackedList PackedTokens Prefetcher RunOnceLoader SeededDataset "
    "SeededStream ShardedStream SharedLock SlotGenerators broadcast round_robin seed_worker shard shard_chunks "
    "sync_random_seed",
    strategies: "awkward_sizes delay_plans habits resume_points scenarios start_methods",
    testing: "DeviceUse Fetch NumberedDataset NumberedStream SeededDelay SimulatedDevices",
    plugin: "repro repro_delay repro_devices repro_lock repro_scenario",
}
MEMBERS = {
    Repro: f"{ASSERTIONS} check fuzz record run snapshot",
    repro_loader.Report: "allowed checks findings notes obstacle ok raise_for_errors seconds seed target to_html "
    "to_json traces unmet",
    repro_loader.Finding: "fix location look_at message name regression_test replay replay_command scenario severity "
    "to_json witness",
    repro_loader.Env: "data_rank data_world_size device epochs local_rank local_world_size lock node_rank num_workers "
    "persistent_workers prefetch_factor rank resume_at section seed shared skip start_method world_size",
}
OPTIONS = (
    "allow baseline budget coverage delays epochs ignore in-place invariant key max-batches mixture nodes profile "
    "ranks replicas require resume-ranks resume-workers sections seed seeding setup source start strict timeout "
    "update-baseline virtual-ranks workers"
)


def undocumented(names):
    manual = " ".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    return [name for name in names if not re.search(rf"(?m)(^|[`.]){name}\b", manual)]


@pytest.mark.parametrize("module", EXPORTS, ids=lambda module: module.__name__)
def test_exports(module):
    assert module.__all__ == EXPORTS[module].split()
    assert all(hasattr(module, name) for name in module.__all__)
    assert undocumented(module.__all__) == []


@pytest.mark.parametrize("kind", MEMBERS, ids=lambda kind: kind.__name__)
def test_members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert sorted({name for name in (*dir(kind), *fields) if name[0] != "_"}) == MEMBERS[kind].split()
    assert undocumented(MEMBERS[kind].split()) == []


def test_options():
    assert sorted(flags()) == OPTIONS.split()
    assert sorted(flags(for_scripts=True).keys() - flags().keys()) == ["loader", "model", "restart-args"]
    assert undocumented(flags(for_scripts=True)) == []


def test_the_wheel_would_hold_every_file_of_the_packages():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    for package, folder in listed["package-dir"].items():
        for file in (ROOT / folder).rglob("*.*"):
            if "__pycache__" not in file.parts:
                assert ".".join([package, *file.parent.relative_to(ROOT / folder).parts]) in listed["packages"]
                assert any(fnmatch(file.name, pattern) for pattern in ("*.py", *listed["package-data"]["*"]))
