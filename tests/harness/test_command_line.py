import json
import subprocess
import sys
from pathlib import Path

import pytest

from repro_loader.cli import main

PIPELINES = """\
from torch.utils.data import DataLoader, DistributedSampler

def fixed(env, stray=0):
    data = ["\\x1b[31m[bold]" + str(number) for number in range(24)]
    sampler = DistributedSampler(data, seed=env.seed + stray * env.rank)
    return DataLoader(data, 4, sampler=sampler, num_workers=env.num_workers)

def broken(env):
    return fixed(env, stray=1)

def crashing(env):
    raise KeyError("\\x1b[2J") from OSError("\\x1b[2J[bold]")
"""
QUICK = ["--profile", "quick", "--workers", "0"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    # As a Windows editor saves it, under the name of a standard module.
    Path("queue.py").write_text(PIPELINES, encoding="utf-8-sig", newline="\r\n")
    return folder


def test_a_finding_gives_status_1_a_json_report_and_a_token_that_replays(project, capsys):
    assert main(["check", "queue.py:broken", *QUICK, "--seed=3", "--json", "out.json", "--html=new/a.html"]) == 1
    assert "shard-overlap" in Path("new/a.html").read_text("utf-8")
    report = json.loads(Path("out.json").read_text())
    (finding,) = report["findings"]
    assert (report["format"], report["ok"]) == (1, False)
    assert (finding["name"], finding["severity"]) == ("shard-overlap", "error")
    assert {"ranks": 2, "workers": 0, "start": "fork", "seed": 3}.items() <= finding["scenario"].items()
    assert {
        "name": "wrong-pin-device",
        "status": "not-checked",
        "reason": "the loader does not pin",
        "applies": False,
        "part": "",
    } in report["checks"]
    assert all({"ranks", "workers", "start", "seed", "epochs", "seconds"} <= run.keys() for run in report["runs"])
    assert {run["ranks"] for run in report["runs"] if run["findings"] == ["shard-overlap"]} == {2}
    assert f"repro-loader replay {finding['replay']}" in capsys.readouterr().out
    assert main(["replay", finding["replay"]]) == 1
    assert finding["message"] in capsys.readouterr().out
    Path("queue.py").write_text(PIPELINES.replace("stray=1", "stray=0"))
    assert main(["replay", finding["replay"]]) == 0


def test_a_correct_or_allowed_pipeline_gives_status_0(project):
    assert main(["check", f"{project}/queue.py:fixed", *QUICK]) == 0
    Path("pyproject.toml").write_text('[tool.repro-loader]\nallow = ["shard-overlap", "missing-samples"]\n')
    assert main(["check", "queue.py:broken", *QUICK]) == 0


def test_users_text_cannot_drive_the_terminal(project, capsys):
    assert main(["check", "queue.py:crashing", *QUICK]) == 1
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert r"\x1b[2J[bold]" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["check", "absent.py:build"], "there is no Python file 'absent.py'"),
        (["check", "queue.py"], "expected FILE.py:FUNCTION"),
        (["check", "queue.py:fixd"], "did you mean 'fixed'"),
        (["check", "queue.py:fixed", "--ranks", "two"], "ranks: expected a whole number"),
        (["check", "queue.py:fixed", "--json", "queue.py/out.json"], "queue.py is not a folder"),
        (["check", "queue.py:fixed", "--html", "."], "it is a folder"),
        (["check", "queue.py:fixed", "--html", "out", "--json", "./out"], "the same file"),
        (["run", "--html", "queue.py", "other.py"], "would overwrite a Python file"),
        (["check", "queue.py:fixed", "--rank=2"], "unrecognized"),
        (["replay", "rl1.abc"], "damaged"),
        (["run", "absent.py"], "there is no script"),
        (["explain", "hung"], "did you mean 'hang'"),
    ],
)
def test_misuse_gives_status_2_and_one_line(project, capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_the_demo_catches_all_four_bugs():
    demo = Path(__file__).parents[2] / "examples" / "demo" / "run_demo.py"
    output = subprocess.check_output([sys.executable, demo, "quick"], text=True)
    for name in ("nondeterministic", "lock-overlap", "shard-overlap", "wrong-pin-device"):
        assert f"error {name}" in output
    assert output.count(": passes") == 4
