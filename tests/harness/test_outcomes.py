"""What `ok`, `passed` and the exit status mean."""

import json
from pathlib import Path

import pytest
import torch
from harness_parts import Rows, check_named, found, judge, sharded
from torch.utils.data import DataLoader, DistributedSampler

from repro_loader import CheckFailed, UsageError, assert_disjoint, assert_sharded, check
from repro_loader.cli import main
from repro_loader.recording import hooks

SMALL = {"profile": "quick", "workers": 0, "delays": "off"}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(source, *arguments):
        Path("data.py").write_text(source)
        status = main([arguments[0], "--profile=quick", "--workers=0", "--delays=off", *arguments[1:]])
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("raise SystemExit(print('needs a cluster'))", ["run", "data.py"]),
        ("def build(env): print('needs a cluster'); env.skip('not here')", ["check", "data.py:build"]),
    ],
)
def test_a_run_that_checks_nothing_exits_2_with_what_the_target_said(command, source, arguments):
    status, output = command(source, *arguments)
    assert (status, "needs a cluster" in output, output.splitlines()[-1].startswith("NOT CHECKED")) == (2, True, True)


def test_a_required_check_must_pass(command):
    source = "def build(env): return range(env.rank, 24, env.world_size)"
    assert command(source, "check", "data.py:build", "--require=coverage,nondeterministic")[0] == 0
    status, output = command(source, "check", "data.py:build", "--require=resume", "--json=out.json")
    assert (status, "required resume-mismatch was not checked: nothing has state_dict" in output) == (1, True)
    report = json.loads(Path("out.json").read_text())
    assert (report["ok"], report["unmet"], report["findings"]) == (False, ["resume-mismatch"], [])


def test_an_assertion_also_checks_what_is_required():
    with pytest.raises(CheckFailed, match="required lock-overlap was not checked: no code is marked"):
        assert_sharded(Rows(), require="locks", **SMALL)
    with pytest.raises(UsageError, match="did you mean 'coverage'"):
        check(Rows(), require="coverge")


def test_the_last_line_says_what_went_unchecked():
    single_gpu = str(judge(DataLoader(Rows(), 4), "coverage", workers=0)).splitlines()[-1]
    assert "; ranks, coverage went unchecked (" in single_gpu
    assert "unchecked" not in str(judge(Rows(), "coverage", workers=0)).splitlines()[-1]


def test_an_empty_dataset_is_missing_its_samples():
    report = check(lambda env: sharded([], env), **SMALL)
    assert found(report) == {"missing-samples": "error"}
    assert {check_named(report, name).status for name in ("nondeterministic", "shard-overlap")} == {"not-checked"}


def test_torchs_own_refusal_is_a_crash_and_the_users_is_not():
    def both(env):
        return DataLoader(Rows(), 4, shuffle=True, sampler=DistributedSampler(Rows()) if env.world_size > 1 else None)

    def alone(env):
        if env.world_size > 1:
            raise ValueError("one GPU only")
        return Rows()

    assert found(judge(both, "coverage", workers=0)) == {"crash": "error"}
    report = judge(alone, "coverage", workers=0, ranks=(1, 2))
    assert (found(report), check_named(report, "shard-overlap").reason) == ({}, "it did not run with 2 ranks")


def test_a_misspelt_table_is_refused(command):
    Path("pyproject.toml").write_text("[tool.repro_loader]\nranks = 2\n")
    status, output = command("build = range(8)", "check", "data.py:build")
    assert (status, "[tool.repro_loader] is not read; name it [tool.repro-loader]" in output) == (2, True)


def test_names_that_match_nothing_get_a_word():
    report = judge(Rows(), "locks", ranks=1, workers=0, ignore=("x", "pth"), sections="harness_parts.worker")
    assert [note.split()[0] for note in report.notes if "=" in note.split()[0]] == [
        "sections='harness_parts.worker'",
        "ignore='pth'",
    ]


def test_a_field_that_cannot_be_read_leaves_determinism_open_until_it_is_ignored():
    def build(env):
        return [{"id": number, "lines": (line for line in "ab")} for number in range(8)]

    report = judge(build, "determinism", ranks=1, workers=0)
    assert "lines (a generator)" in check_named(report, "nondeterministic").reason
    report = judge(build, "determinism", ranks=1, workers=0, ignore="lines")
    assert check_named(report, "nondeterministic").status == "passed"


def test_a_probes_own_error_is_not_the_users_crash():
    def build(env):
        for probe in (probe for probe in hooks.switched_on if probe.name == "handles"):
            probe.pass_begins = lambda *arguments: {}["fault"]
        return sharded(Rows(), env)

    report = judge(build, "state", ranks=1, workers=2)
    assert (found(report), "probe of repro-loader failed" in check_named(report, "shared-handle").reason) == ({}, True)


@pytest.mark.parametrize("make", [range, torch.arange], ids=["integers", "tensors"])
def test_two_single_gpu_loaders_are_told_apart_by_content(make):
    assert assert_disjoint(DataLoader(make(24), 4), DataLoader(make(100, 124), 4), **SMALL).ok
    with pytest.raises(CheckFailed, match="4 samples in common"):
        assert_disjoint(DataLoader(make(24), 4), DataLoader(make(20, 44), 4), **SMALL)
