import re

import pytest
from pytest_repro_loader.results import Result
from pytest_repro_loader.summary import summary_lines


def seed_of(result):
    return int(re.search(r"^repro-loader: profile \w+, --repro-loader-seed=(\d+)$", result.text, re.MULTILINE)[1])


@pytest.mark.parametrize("flags", [[], ["--repro-loader"]])
def test_unused_plugin_imports_neither_torch_nor_numpy(pytester, run, flags):
    pytester.makepyfile(
        f"""
        import sys

        def test_light():
            assert not {{"torch", "numpy"}} & set(sys.modules)
            assert ("repro_loader.launch" in sys.modules) == {bool(flags)}
        """
    )
    result = run(*flags)
    result.assert_outcomes(passed=1)
    assert result.summary == ("no test used a DataLoader or a check" if flags else "")
    assert ("repro-loader: profile standard" in result.text) == bool(flags)


def test_fixture_under_plain_pytest(suite, run):
    suite("direct")
    result = run("-rs", "--strict-markers")
    assert result.failed == {"test_finding", "test_rank_fails"}
    result.assert_outcomes(passed=6, failed=2, skipped=2)
    failure = result.failure("test_finding")
    assert "error shard-overlap: " in failure
    assert "replay     pytest test_direct.py::test_finding --repro-loader-seed=0" in failure
    assert "fixture.py" not in failure
    assert result.findings["test_finding"] == {"shard-overlap"}
    assert "rank 1 failed: KeyError: 'no such shard'" in result.failure("test_rank_fails")
    assert 'raise KeyError("no such shard")' in result.failure("test_rank_fails")
    assert "_runs.py" not in result.failure("test_rank_fails")
    result.stdout.fnmatch_lines(["SKIPPED*test_direct.py*needs four ranks"])
    assert "no code is marked with section()" in result.about("test_nothing_to_look_at")
    assert result.summary.count("no DataLoader started a worker") == 1  # once for the run, not for each check
    assert "the test caught the error" in result.about("test_error_carries_the_report")
    assert "7 pipelines: 3 with errors, 3 with no finding, 1 not checked" in result.summary


def test_last_seed(pytester, run):
    pytester.makepyfile("def test_seed(repro_scenario): print(f'<seed {repro_scenario.seed}>')")
    missing = run("--repro-loader", "--repro-loader-seed=last")
    assert missing.status == pytest.ExitCode.USAGE_ERROR
    assert "'last' needs an earlier run" in missing.text
    seed = seed_of(run("--repro-loader"))
    assert "<seed 0>" in run("-s").text
    run("--repro-loader", "--repro-loader-seed=123456", "--collect-only")
    again = run("--repro-loader", "--repro-loader-seed=last", "-s")
    assert seed_of(again) == seed
    assert set(re.findall(r"<seed (\d+)>", again.text)) == {str(seed)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--repro-loader-ranks=0"], "ranks: expected a whole number from 1 to 64, got '0'"),
        (["--repro-loader-allow=shard-overlop"], "did you mean 'shard-overlap'?"),
        (["--repro-loader-seed=last", "-p", "no:cacheprovider"], "cacheprovider"),
    ],
)
def test_bad_flag(run, flags, message):
    result = run(*flags)
    assert result.status == pytest.ExitCode.USAGE_ERROR
    assert message in result.text
    assert "Traceback" not in result.text


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
@pytest.mark.slow
def test_classes_of_a_test_file_reach_spawned_workers(suite, run, mode):
    suite("definitions", "my tests")
    result = run(f"--import-mode={mode}", "--repro-loader", "--repro-loader-profile=quick", "-v")
    result.assert_outcomes(passed=2)
    assert "1 pipeline: 1 with no finding" in result.summary
    assert "start-method-dependent" not in result.summary  # so it was compared, and passed


def test_matrix_ids(pytester, run):
    pytester.makepyfile(
        """
        import pytest

        def test_profile(repro_scenario): ...

        @pytest.mark.repro_loader(ranks=2, workers="1,3", start=["fork", "spawn"])
        def test_chosen(repro_scenario): ...
        """
    )

    def ids(test, *flags):
        return re.findall(rf"::{test}\[(.*)\]", run("--collect-only", "-q", *flags).text)

    assert ids("test_profile") == [f"ranks{r}-workers{w}-fork" for r in (1, 2) for w in (0, 2)]
    standard = [f"ranks{r}-workers{w}-fork" for r in (1, 2, 3) for w in (0, 1, 2, 3)]
    assert ids("test_profile", "--repro-loader") == [*standard, "ranks2-workers1-spawn"]
    assert ids("test_chosen", "-k", "workers3 and spawn", "--repro-loader-ranks=1") == ["ranks2-workers3-spawn"]


def test_summary_stays_short():
    by_test = {f"test_{number:02}": [Result("loader", skipped="a mock")] for number in range(30)}
    by_test["test_given"] = [Result("build", errors={"leak": ["error leak"]}, checks=["leak"]) for _ in range(20)]
    lines = list(summary_lines(by_test, verbosity=0))
    assert (lines.count("  not checked: a mock"), lines.count("  error leak")) == (10, 3)
    assert lines[-2:] == ["and 37 more; -v lists them", "50 pipelines: 20 with errors, 30 not checked; -v shows each"]
    assert len(list(summary_lines(by_test, verbosity=1))) == 101
