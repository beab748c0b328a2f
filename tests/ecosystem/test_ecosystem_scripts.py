"""Scripts that leave their ranks and loops to Lightning, accelerate or the Hugging Face Trainer."""

import json
from pathlib import Path

import pytest

from repro_loader.cli import main

SCRIPTS = Path(__file__).parents[2] / "examples" / "scripts"

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # A second server would import the framework again.

    def run(script, *arguments, options=()):
        given = ["--profile=quick", "--workers=0", "--delays=off", "--json=out.json", *options]
        main(["run", *given, str(SCRIPTS / script), *arguments])
        assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
        report = json.loads(Path("out.json").read_text())
        report["passed"] = {check["name"] for check in report["checks"] if check["status"] == "passed"}
        return report

    return run


@pytest.mark.parametrize("script", ["with_lightning.py", "with_trainer.py", "with_accelerate.py"])
def test_a_framework_runs_on_several_ranks_and_splitting_twice_is_caught(run, script):
    restarts = script == "with_trainer.py"
    fixed = run(script, options=["--restart-args=--resume"] * restarts)
    assert (fixed["findings"], "resume-mismatch" in fixed["passed"]) == ([], restarts)
    assert {"shard-overlap", "missing-samples", "nondeterministic", "uneven-ranks"} <= fixed["passed"]
    assert "The train and validation loaders have no sample in common." in fixed["notes"]
    assert {each["steps"] for each in fixed["runs"] if not each.keys() & {"scout", "watch_checkpoints"}} == {1}
    assert [finding["name"] for finding in run(script, "--split-by-hand")["findings"]] == ["missing-samples"]
