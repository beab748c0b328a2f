import os
import re

import pytest

COUNTING = """
from repro_loader.discovery import examination

def counted(found, *choices, examine=examination.examine):
    with open("examined", "a") as file:
        file.write(found.title + "\\n")
    return examine(found, *choices)

examination.examine = counted
"""


@pytest.mark.slow
def test_workers_give_the_result_of_a_serial_run(pytester, suite, run):
    suite("existing")
    suite("spread")
    pytester.makeconftest(COUNTING)
    flags = ("--repro-loader", "--repro-loader-profile=quick", "--repro-loader-delays=off")
    spread = run(*flags, "-n", "2", shuffled=True)
    assert spread.status == 1
    broken = ["test_stream", *(f"test_same_loader[{copy}]" for copy in range(4))]
    assert spread.findings == {test: {"shard-overlap"} for test in broken}
    assert spread.failed == set(broken)
    assert "and 3 more tests" in spread.about("test_same_loader[0]")
    assert len((pytester.path / "examined").read_text().splitlines()) == 3
    serial = run(*flags, "--repro-loader-seed=last")
    assert len((pytester.path / "examined").read_text().splitlines()) == 6
    assert set(serial.cases) == set(spread.cases)
    assert serial.findings == spread.findings
    assert serial.summary.partition("\n-")[0] == spread.summary.partition("\n-")[0]
    seed = re.search(r"--repro-loader-seed=(\d+)", spread.text)[1]
    assert (pytester.path / "seeds").read_text().split() == [seed] * 4


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to limit a process to one core")
@pytest.mark.slow
def test_workers_take_turns_when_they_outnumber_the_cores(suite, run):
    suite("throttled")
    run("-n", "2", "--dist=each").assert_outcomes(passed=2)


@pytest.mark.slow
def test_workers_share_a_baseline_and_only_new_findings_are_annotated(pytester, monkeypatch, suite, run):
    suite("existing")
    flags = ["-n2", "--repro-loader", "--repro-loader-profile=quick", "--repro-loader-baseline=known.json"]
    flags += ["--repro-loader-delays=off", "--repro-loader-ranks=1"]
    assert run(*flags, "--repro-loader-update-baseline").status == 0
    assert '"shard-overlap"' in (pytester.path / "known.json").read_text()
    suite("spread")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    later = run(*flags)
    assert later.failed == {f"test_same_loader[{copy}]" for copy in range(4)}
    assert set(re.findall(r"(?m)^::error file=\S*?(\w+\.py),", later.text)) == {"test_spread.py"}
