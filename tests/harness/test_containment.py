"""Whatever the user's code does, there is a finding and nothing is left running."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from harness_parts import Rows, found, judge, sharded

from repro_loader import record


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(threading.Lock())


def throw(error):
    raise error


class Faulty(Rows):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __getitem__(self, index):
        return self.fault() if index == 5 else index


FAULTS = {
    "exception": (lambda: 1 / 0, "ZeroDivisionError"),
    "unpicklable exception": (lambda: throw(Unpicklable(1, 2)), "Unpicklable"),
    "sys.exit": (lambda: sys.exit(3), "SystemExit|exited unexpectedly"),
    "os._exit": (lambda: os._exit(3), "status 3|exited unexpectedly"),
    "segfault": (lambda: ctypes.string_at(0), "SIGSEGV|Segmentation fault|exited unexpectedly"),
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL|Killed|exited unexpectedly"),
    "stdin": (input, "EOFError|closed file"),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("fault", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_fetch_is_a_crash(fault, words, workers):
    report = judge(lambda env: sharded(Faulty(fault), env), ranks=1, workers=workers)
    assert found(report) == {"crash": "error"}
    assert any(word in report.findings[0].message for word in words.split("|"))


def test_a_crash_shows_the_users_frames_and_none_of_ours():
    finding = judge(lambda env: sharded(Faulty(lambda: {}["label"]), env), ranks=2, workers=2).findings[0]
    traceback = "\n".join(finding.witness)
    assert "KeyError: 'label'" in finding.message
    assert finding.location.startswith(__file__)
    assert "in __getitem__" in traceback
    assert "repro_loader" not in traceback.replace(__file__, "")


def test_a_hang_gives_stacks_and_leaves_nothing_behind(tmp_path):
    def stuck():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A grandchild in a session of its own, whose parent is gone.
        start = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, stdout=s.DEVNULL).pid)"
        orphan = int(subprocess.check_output([sys.executable, "-c", start]))
        (tmp_path / "left").write_text(f"{os.getpid()} {orphan} {SharedMemory(create=True, size=8).name}")
        threading.Event().wait()

    report = judge(lambda env: sharded(Faulty(stuck), env), ranks=1, workers=1, timeout=3)
    assert found(report) == {"hang": "error"}
    assert "in stuck" in "\n".join(report.findings[0].witness)
    *pids, segment = (tmp_path / "left").read_text().split()
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    assert not Path("/dev/shm", segment).exists()
    assert record(Rows()).completed


def test_ranks_that_run_out_of_batches_are_named_as_the_cause_of_a_hang():
    def loop(env):
        for _ in env.epochs():
            for step in range(3 + env.rank):
                yield step
                dist.barrier()

    assert found(judge(loop, "coverage", ranks=2, workers=0, epochs=1, timeout=3)) == {"uneven-ranks": "error"}


HOST = """
import os, threading, repro_loader

def build(env):
    with open({fifo!r}, "w") as out:
        out.write(str(os.getpid()))
    threading.Event().wait()

repro_loader.check(build, profile="quick")
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_host(ending, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    (scratch := tmp_path / "scratch").mkdir()
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + HOST.format(fifo=str(fifo))
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(scratch)}) as host:
        rank = psutil.Process(int(fifo.read_text()))
        family = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(ending)
    assert rank in family
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert list(scratch.iterdir()) == []
