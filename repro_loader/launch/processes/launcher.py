"""The launcher: it imports a target's libraries, starts a leader for each run, and supervises the runs.

It runs none of the user's code, so it is there to clean up whatever that code does.
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from repro_loader.launch.processes import reaping
from repro_loader.launch.processes.messages import Abort, Cancel, Cancelled, Prepare, Ready, Start
from repro_loader.launch.processes.preloading import preload
from repro_loader.launch.processes.supervision import TICK, Run
from repro_loader.launch.targets.job import CURRENT_TEST, Job
from repro_loader.recording.files.imports import TORCHRUN_VARIABLES


class Launcher:
    def __init__(self, host: Any, scratch: Path) -> None:
        self._host, self._scratch = host, scratch
        self._job: Job | None = None
        self._runs: list[Run] = []
        self._reusable = True

    def serve(self) -> None:
        """Handle requests until the host retires this launcher or goes away."""
        reaping.adopt_orphans()
        try:
            while True:
                ready = wait([self._host, *(run.done for run in self._runs)], TICK if self._runs else None)
                if self._host in ready and not self._handle(self._host.recv()):
                    return
                for run in [run for run in self._runs if run.is_over()]:
                    self._runs.remove(run)
                    self._host.send(run.end(self._runs))
        finally:
            self._cancel()

    def _handle(self, request: object) -> bool:
        if isinstance(request, Prepare):
            self._take_on(request.job)
            self._reusable &= preload(request.libraries, request.job.timeout, request.sandbox)
            self._host.send(Ready(self._reusable))
        elif isinstance(request, Start) and self._job:
            inherited = [self._host, *(run.done for run in self._runs)]
            run = Run(self._job, request, self._scratch / str(request.number))
            if obstacle := run.start(inherited):
                self._host.send(obstacle)
            else:
                self._runs.append(run)
        elif isinstance(request, Abort):
            for run in [run for run in self._runs if run.number == request.number]:
                self._runs.remove(run)
                self._host.send(run.end(self._runs))
        elif isinstance(request, Cancel):
            self._cancel()
            self._host.send(Cancelled())
        else:
            return False
        return True

    def _take_on(self, job: Job) -> None:
        if self._job is None:  # a later job has the same variables, and the libraries may have added their own
            fixed = {name: os.environ[name] for name in ("PYTHONHASHSEED", "OMP_NUM_THREADS")}
            os.environ.clear()
            os.environ.update({**job.variables, **fixed})
            for name in TORCHRUN_VARIABLES:
                os.environ.pop(name, None)
            sys.path[:] = job.search_path
        if CURRENT_TEST in job.variables:
            os.environ[CURRENT_TEST] = job.variables[CURRENT_TEST]
        os.chdir(job.directory)
        importlib.invalidate_caches()
        tempfile.tempdir, self._job = None, job

    def _cancel(self) -> None:
        while self._runs:
            self._runs.pop().discard(self._runs)
