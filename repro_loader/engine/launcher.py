"""The launcher of one target: it imports the target's libraries, forks a leader per run, and supervises the runs.

It runs none of the user's code, so it is there to clean up whatever that code does.
"""

from __future__ import annotations

import gc
import importlib
import os
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from repro_loader.engine import reaping
from repro_loader.engine.failures import without_plumbing
from repro_loader.engine.job import Job
from repro_loader.engine.leader import describe_exit, lead
from repro_loader.probes import generator_kinds
from repro_loader.probes.census import live_segments
from repro_loader.probes.footprint import LAUNCHER_VARIABLES, ImportWatch
from repro_loader.probes.install import STACK_SIGNAL, STACKS
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Event, Failure, Hang
from repro_loader.trace.files import PATTERN, encode, event_file

_TICK = 0.25
_STACK_SECONDS = 0.3


def prepare(job: Job, libraries: list[tuple[str, dict[str, str]]]) -> bool:
    """Take on the host's surroundings and import `libraries`. Return False if forking would now be unsafe."""
    fixed = {name: os.environ[name] for name in ("PYTHONHASHSEED", "OMP_NUM_THREADS")}
    os.environ.clear()
    os.environ.update({**job.variables, **fixed})
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.chdir(job.directory)
    sys.path[:] = job.search_path
    importlib.invalidate_caches()
    tempfile.tempdir = None
    with ImportWatch(early=True) as imports:
        for name, variables in libraries:
            os.environ.update(variables)
            try:
                importlib.import_module(name)
            except Exception:
                return False
    generator_kinds.seeded_by_the_os += imports.unseeded
    gc.freeze()
    cuda_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return not (imports.unsafe or threading.active_count() > 1 or cuda_started)


@dataclass
class _Run:
    number: int
    folder: Path
    leader: int
    done: int  # a pipe that the leader writes to
    began: float = field(default_factory=time.monotonic)
    written: int = 0
    progressed: float = field(default_factory=time.monotonic)

    def idle_seconds(self) -> float:
        written = sum(path.stat().st_size for path in self.folder.glob(PATTERN))
        if written != self.written:
            self.written, self.progressed = written, time.monotonic()
        return time.monotonic() - self.progressed

    def record(self, event: Event) -> None:
        event.time = time.monotonic_ns()
        event_file(self.folder, os.getpid()).write_bytes(encode(event))

    def stacks(self) -> dict[str, str]:
        for process in psutil.Process(self.leader), *psutil.Process(self.leader).children(recursive=True):
            if (self.folder / f"{STACKS}{process.pid}").exists():  # only these have a handler
                with suppress(psutil.Error):
                    process.send_signal(STACK_SIGNAL or 0)
        time.sleep(_STACK_SECONDS)
        return self.dumped_stacks()

    def dumped_stacks(self) -> dict[str, str]:
        dumps = {}
        for path in sorted(self.folder.glob(f"{STACKS}*")):
            who, _, text = path.read_text(errors="replace").partition("\n")
            if text:
                dumps[f"{who} (pid {path.name.removeprefix(STACKS)})"] = _own_threads(text)
        return dumps


def _own_threads(dump: str) -> str:
    """Keep the main thread, which comes last, and the others that are in the user's code."""
    threads = [
        without_plumbing(f"{block}\n", innermost_first=True)
        for block in dump.partition("\nExtension")[0].strip().split("\n\n")
    ]
    return "".join(thread for thread in threads if thread is threads[-1] or thread.count("File") > 1).rstrip()


class Launcher:
    def __init__(self, host: Connection, job: Job, scratch: Path) -> None:
        self._host, self._job, self._scratch = host, job, scratch
        self._runs: list[_Run] = []

    def serve(self) -> None:
        """Handle requests until the host sends None or goes away."""
        reaping.adopt_orphans()
        try:
            while True:
                ready = wait([self._host, *(run.done for run in self._runs)], _TICK if self._runs else None)
                if self._host in ready:
                    if (request := self._host.recv()) is None:
                        return
                    self._start(*request)
                for run in self._runs[:]:
                    if self._is_over(run, run.done in ready):
                        self._finish(run)
        finally:
            reaping.end_descendants()
            for run in self._runs:
                _remove_segments(run.folder)

    def _start(self, number: int, scenario: Scenario, groups: Any) -> None:
        folder = self._scratch / str(number)
        folder.mkdir()
        done, report_done = os.pipe()
        if leader := os.fork():
            os.close(report_done)
            self._runs.append(_Run(number, folder, leader, done))
            return
        try:
            self._host.close()
            for descriptor in (done, *(run.done for run in self._runs)):
                os.close(descriptor)
            reaping.adopt_orphans()
            lead(self._job, scenario, groups, folder)
            os.write(report_done, b".")
            # Stays until it is ended, so that the run's processes can be told from those of other runs.
            time.sleep(self._job.timeout)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _is_over(self, run: _Run, readable: bool) -> bool:
        if readable and os.read(run.done, 1):
            return True
        pid, status = os.waitpid(run.leader, 0 if readable else os.WNOHANG)
        if pid:
            run.record(Failure("setup", f"the process {describe_exit(os.waitstatus_to_exitcode(status))}", kind="died"))
        elif run.idle_seconds() > self._job.timeout:
            run.record(Hang(run.stacks()))
        else:
            return False
        return True

    def _finish(self, run: _Run) -> None:
        seconds = time.monotonic() - run.began
        self._runs.remove(run)
        reaping.end_descendants(spared=[other.leader for other in self._runs])
        _remove_segments(run.folder)
        os.close(run.done)
        self._host.send((run.number, seconds, run.dumped_stacks()))


def _remove_segments(folder: Path) -> None:
    for segment in live_segments(folder):
        segment.unlink(missing_ok=True)
