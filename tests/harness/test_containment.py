"""Whatever the user's code does, and wherever, there is the right verdict and nothing is left behind."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from harness_parts import Rows, found, judge, sharded

from repro_loader import Scenario, record
from repro_loader.sandbox.model import Way
from repro_loader.search.checking import investigate
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import HashSeed

HERE = Path(__file__).parent
PLACES = ["import", "build", "fetch", "collate", "exit"]
CRASHES = {
    "unpicklable exception": "Unpicklable",
    "sys.exit": "SystemExit|exited unexpectedly",
    "os._exit": "status 3|exited unexpectedly|exit code 3",
    "segfault": "SIGSEGV|Segmentation fault|exited unexpectedly",
    "killed": "SIGKILL|Killed|exited unexpectedly",
    "stdin": "EOFError|closed file",
}
HANGS = {"endless loop": "spin", "deadlock": "deadlock", "skipped collective": "strike", "ignoring SIGTERM": "ignore"}
HARMLESS = ["children and threads", "100 MB of output", "chdir"]
# Python prints an exception from an exit handler and exits as usual. There, a collective fails as the other rank ends.
EXCEPTIONS = ["unpicklable exception", "sys.exit", "stdin", "skipped collective"]


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # `tmp_path` is too long to hold sockets
        yield Path(name)


def leftovers(taken):
    entries = [line.split(" ", 1) for line in taken.read_text().splitlines()]
    assert len(entries) >= 4
    return [name for kind, name in entries if (is_running(int(name)) if kind == "process" else os.path.exists(name))]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


CASES = [(fault, place, Way.OVERLAY) for fault in (*CRASHES, *HANGS, *HARMLESS) for place in PLACES]
CASES += [(fault, "fetch", Way.SUPERVISOR) for fault in ("killed", "deadlock", "children and threads", "chdir")]


@pytest.mark.parametrize(("fault", "place", "way"), CASES, indirect=["way"])
@pytest.mark.usefixtures("way")
def test_a_fault_is_contained(fault, place, real_path, monkeypatch):
    for name, value in {"PLACE": place, "FAULT": fault, "TAKEN": real_path / "taken"}.items():
        monkeypatch.setenv(name, str(value))
    harmless = fault in HARMLESS or (place == "exit" and fault in EXCEPTIONS)
    collective = fault == "skipped collective"
    # A fetch fails in a worker and a collation in the rank, so that both kinds of process meet each fault.
    scenario = Scenario(ranks=1 + collective, workers=int(place == "fetch" and not collective), epochs=1)
    patience = 0.5 if fault == "endless loop" else 1.5  # A loop that computes gets several times as long.
    options = Options(timeout=patience if fault in HANGS and not harmless else 60)
    report = investigate(f"{HERE / 'faults.py'}:build", options, [], [scenario])
    if harmless:
        assert (found(report), report.traces[0].completed) == ({}, True), str(report)
    elif fault in CRASHES:
        assert found(report) == {"crash": "error"}, str(report)
        assert re.search(CRASHES[fault], report.findings[0].message)
    else:
        assert found(report) == {"hang": "error"}, str(report)
        assert f"in {HANGS[fault]}" in "\n".join(report.findings[0].witness)
    assert leftovers(real_path / "taken") == []
    assert record(range(4), epochs=1).completed


@pytest.mark.slow
def test_a_full_temporary_folder_or_shared_memory_is_named(tmp_path, scratch):
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    variables = {**os.environ, "TMPDIR": str(scratch), "TAKEN": str(tmp_path / "taken")}
    lines = subprocess.check_output([*alone, sys.executable, HERE / "full_disks.py"], env=variables).splitlines()
    assert len(lines) == 2 * len(PLACES)
    for fault, place, outcome, afterwards, segments in map(json.loads, lines):
        expected = "/dev/shm is full" if "shared" in fault else "temporary folder .* is full"
        assert re.search("completed|" * (place == "exit") + expected, outcome), (fault, place, outcome)
        assert (afterwards, segments) == ("completed", [])


def test_a_long_temporary_path_does_not_stall_the_workers(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert record(Rows(), scenario=Scenario(workers=1, epochs=1).plus(HashSeed(3))).completed  # on a new server


def test_a_batch_that_cannot_be_sent_is_named_as_the_cause_of_its_hang():
    report = judge(
        lambda env: sharded(Rows(), env, collate_fn=lambda _: threading.Lock()), ranks=1, workers=1, timeout=2
    )
    assert "printed: TypeError: cannot pickle '_thread.lock' object" in str(report.findings[0])


def test_code_that_signals_its_process_group_reaches_its_own_run_alone():
    def build(env):
        assert os.getpgrp() == os.getppid()  # the run's leader, so that the signal can reach nothing else
        os.killpg(os.getpgrp(), signal.SIGKILL)

    assert "SIGKILL" in judge(build, ranks=1, workers=0).findings[0].message
    assert record(range(4), epochs=1).completed


def test_a_process_that_the_harness_did_not_start_is_left_alone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert found(judge(lambda env: os._exit(1), ranks=1, workers=0)) == {"crash": "error"}
        assert bystander.poll() is None


class Unlabelled(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index)["label"]


def test_a_crash_shows_the_users_frames_and_none_of_ours():
    finding = judge(lambda env: sharded(Unlabelled(), env), ranks=2, workers=2).findings[0]
    traceback = "\n".join(finding.witness)
    assert "KeyError: 'label'" in finding.message
    assert finding.location.startswith(__file__)
    assert "in __getitem__" in traceback
    assert "repro_loader" not in traceback.replace(__file__, "")


def test_ranks_that_run_out_of_batches_are_named_as_the_cause_of_a_hang():
    def loop(env):
        for _ in env.epochs():
            for step in range(3 + env.rank):
                yield step
                dist.barrier()

    assert found(judge(loop, "coverage", ranks=2, workers=0, epochs=1, timeout=3)) == {"uneven-ranks": "error"}


def test_a_batch_that_outlasts_the_timeout_is_no_hang_while_its_samples_come():
    class Slow(Rows):
        def __getitem__(self, index):
            time.sleep(0.25)
            return index

    assert record(lambda env: sharded(Slow(12), env, batch_size=12), epochs=1, timeout=2).completed


def test_a_step_that_computes_for_longer_than_the_timeout_is_no_hang():
    def build(env):
        end = time.process_time() + 2
        while time.process_time() < end:
            pass
        return range(4)

    assert record(build, epochs=1, timeout=1.5).completed


SUITE = """
import os, threading

def build(env):
    import faults

    faults.take_resources()
    open("written", "w").close()
    with open(os.environ["TORCH_HOME"] + "/fifo", "w") as fifo:
        fifo.write("stuck")
    threading.Event().wait()

def test_stuck(repro):
    repro.check(build)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_pytest(ending, tmp_path, tmp_path_factory, scratch):
    os.mkfifo((cache := tmp_path_factory.mktemp("cache")) / "fifo")  # A download cache stays real.
    (tmp_path / "test_stuck.py").write_text(SUITE)
    shutil.copy(HERE / "faults.py", tmp_path)
    variables = {**os.environ, "TMPDIR": str(scratch), "TORCH_HOME": str(cache), "TAKEN": str(cache / "taken")}
    # A shell starts its background jobs with Ctrl-C ignored.
    code = "import pytest, signal; signal.signal(signal.SIGINT, signal.default_int_handler); pytest.main()"
    with subprocess.Popen([sys.executable, "-c", code], env=variables, cwd=tmp_path) as host:
        assert (cache / "fifo").read_text() == "stuck"
        family = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(ending)
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [process for process in alive if is_running(process.pid)] == []
    assert (leftovers(cache / "taken"), list(scratch.iterdir()), (tmp_path / "written").exists()) == ([], [], False)
