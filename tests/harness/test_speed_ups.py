"""What makes checks fast must not change their verdicts."""

import itertools
import os
import textwrap
import time

import pytest
from harness_parts import Rows, found, judge, sharded
from torch.utils.data import DataLoader, DistributedSampler

from repro_loader import Scenario
from repro_loader.history.events import Batch
from repro_loader.launch.host import runner
from repro_loader.settings.options import Options
from repro_loader.settings.script import Script

TARGET = """
import library

def build(env):
    library.uses += 1
    return [(library.uses, library.value)]
"""


@pytest.fixture
def project(real_path, monkeypatch):
    """Install a library that logs each import, and return a target that uses it and the log."""

    def project(source):
        (folder := real_path / "site-packages").mkdir()
        log = real_path / "imports"
        header = f"import os, time\nuses = value = 0\n{textwrap.dedent(source)}\n"
        (folder / "library.py").write_text(f"{header}with open({str(log)!r}, 'a') as log: log.write('.')\n")
        (real_path / "target.py").write_text(TARGET)
        monkeypatch.syspath_prepend(folder)
        return f"{real_path / 'target.py'}:build", log

    return project


def outputs(report):
    return {(batch.rank, *batch.shown.values()) for trace in report.traces for batch in trace.of(Batch)}


def test_a_slow_library_is_imported_once_and_no_run_sees_what_another_left(project):
    target, log = project("time.sleep(1.5)")
    report = judge(target, "determinism", workers=0)
    assert (found(report), len(report.traces) > 4, log.read_text()) == ({}, True, ".")
    assert outputs(report) == {(0, "1", "0"), (1, "1", "0")}


@pytest.mark.parametrize("before_reading", [0, 0.6], ids=["at once", "after it has been taken for slow"])
def test_a_library_that_reads_the_rank_is_imported_by_each_rank(project, before_reading):
    target, _ = project(f"time.sleep({before_reading}); value = int(os.environ.get('RANK', -1)); time.sleep(0.02)")
    assert outputs(judge(target, workers=0)) == {(0, "1", "0"), (1, "1", "1")}


def test_a_library_that_starts_a_thread_has_it_in_each_rank(project):
    target, _ = project("""
        import threading
        time.sleep(0.02)
        (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
        del value
        def __getattr__(name):
            return thread.is_alive() if name == "value" else None
    """)
    assert outputs(judge(target, workers=0)) == {(0, "1", "True"), (1, "1", "True")}


def test_a_preloaded_library_with_an_unseeded_generator_stays_unseeded(project):
    target, _ = project("""
        import random
        time.sleep(0.02)
        generator = random.Random()
        del value
        def __getattr__(name):
            return generator.random() if name == "value" else None
    """)
    assert found(judge(target, "determinism", ranks=1, workers=0)) == {"nondeterministic": "error"}


def test_a_variable_that_one_run_sets_is_gone_in_the_next():
    def build(env):
        seen, os.environ["LEFT_BY_A_RUN"] = os.environ.get("LEFT_BY_A_RUN"), "yes"
        return [seen]

    assert outputs(judge(build, "determinism", ranks=1, workers=0)) == {(0, "None")}


def spans(report):
    return sorted((trace.events[0].time, trace.events[-1].time) for trace in report.traces)


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    return lambda count: monkeypatch.setattr(runner, "usable_cores", lambda: count)


def test_runs_side_by_side_give_the_verdict_of_runs_in_turn(cores):
    def build(env):
        return DataLoader(Rows(), 4, sampler=DistributedSampler(Rows(), seed=env.rank), num_workers=env.num_workers)

    verdicts = []
    for count in (1, 4):
        cores(count)
        report = judge(build, "coverage", "determinism")
        verdicts.append((report.findings, report.checks, report.notes))
    assert verdicts[0] == verdicts[1]
    assert found(report) == {"shard-overlap": "error"}


def test_runs_really_go_side_by_side_though_they_write_one_file(cores, real_path, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache") / "cache"

    def build(env):
        cache.touch(exist_ok=False)
        os.mknod(
            real_path / str(os.getpid())
        )  # Python does not report this call, which would make the runs take turns.
        while len(os.listdir(real_path)) == 2:  # The first run goes alone; the second hangs unless the third is alive.
            time.sleep(0.01)
        return [1]

    cores(2)
    assert found(judge(build, ranks=1, workers="0,2", start="fork", timeout=20)) == {}


def test_runs_that_write_one_real_file_take_turns(cores, real_path):
    def build(env):
        (real_path / "cache").write_text(str(env.num_workers))
        return sharded(Rows(), env)

    cores(4)
    assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans(judge(build, ranks=1))))


def test_the_runs_of_a_script_go_side_by_side(cores, real_path, tmp_path_factory):
    (script := tmp_path_factory.mktemp("project") / "train.py").write_text(f"""if True:
        import os, time, torch
        torch.save(0, __file__ + ".pt")
        os.mknod(f"{real_path}/{{os.getpid()}}")
        while len(os.listdir("{real_path}")) == 2:
            time.sleep(0.01)
        list(torch.utils.data.DataLoader(range(4)))
    """)
    cores(2)
    with runner.Runner(Script(str(script)), Options(timeout=20)) as runs:
        assert [trace.completed for trace in runs.run(Scenario(seed=seed) for seed in range(3))] == [True] * 3
