"""Run scenarios of one target, side by side where that is safe, and return their traces."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from repro_loader.engine import client
from repro_loader.engine.job import Job
from repro_loader.engine.server import CLOSED
from repro_loader.errors import UsageError
from repro_loader.scenario.options import Options
from repro_loader.scenario.profiles import MAX_PROCESSES
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Failure, Footprint, Hang, SectionVisit, SideEffect
from repro_loader.trace.files import OUTPUT, read_events
from repro_loader.trace.trace import Trace

_OUTPUT_BYTES = 4000
_WORTH_PRELOADING = 0.01  # seconds of importing in each rank

_numbers = itertools.count()


def _usable_cores() -> int:
    cores = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else os.cpu_count()
    # Each xdist worker has a server of its own.
    return max(1, (cores or 1) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))


class Runner:
    """A context manager. Nothing that it started outlives it, apart from idle warm servers."""

    def __init__(self, target: Any, options: Options, virtual: list[Scenario] | None = None) -> None:
        """With `virtual`, each run's one rank goes through those scenarios on virtual ranks."""
        self._options = options
        self._job = Job.pack(target, options, virtual)
        self._servers: dict[int, client.Server] = {}
        self._libraries: list[tuple[str, dict[str, str]]] = []
        self._running: dict[int, Scenario] = {}
        self._side_by_side = _usable_cores()
        self.hung = False

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None or issubclass(kind, UsageError):
                self._close()
        finally:
            for server in self._servers.values():
                server.stop()

    def run(self, scenarios: Iterable[Scenario], on_trace: Callable[[Trace], None] = lambda trace: None) -> list[Trace]:
        """Return a trace for each scenario, or fewer after a hang, which ends the work."""
        waiting = list(scenarios)
        traces: list[Trace] = []
        together = False
        while (waiting or self._running) and not self.hung:
            while waiting and self._has_room(waiting[0]):
                self._start(waiting.pop(0))
                together = together or len(self._running) > 1
            trace = self._collect()
            if self._side_by_side > 1 and any(map(trace.of, (SideEffect, SectionVisit))):
                # The pipeline shares something outside its run, so runs may have disturbed each other.
                self._side_by_side = 1
                if together:
                    waiting = [*(each.scenario for each in (*traces, trace)), *self._running.values(), *waiting]
                    traces = []
                    self._close()
                    continue
            self.hung = bool(trace.of(Hang))
            traces.append(trace)
            on_trace(trace)
        self._preload(traces)
        return traces

    def _has_room(self, scenario: Scenario) -> bool:
        processes = sum(each.processes for each in (scenario, *self._running.values()))
        return not self._running or (len(self._running) < self._side_by_side and processes <= MAX_PROCESSES)

    def _start(self, scenario: Scenario) -> None:
        counts = (scenario.ranks, *(scenario.resume_on or ())[:1])
        groups = {ranks: self._options.groups(ranks) for ranks in counts}
        if scenario.hash_seed not in self._servers:
            self._servers[scenario.hash_seed] = client.borrow(scenario.hash_seed)
            self._servers[scenario.hash_seed].send((self._job, self._libraries))
        number = next(_numbers)
        self._running[number] = scenario
        self._servers[scenario.hash_seed].send((number, scenario, groups))

    def _collect(self) -> Trace:
        servers = {server.connection: server for server in self._servers.values()}
        server = servers[wait(list(servers))[0]]  # type: ignore[index]
        number, seconds, stacks = server.receive()
        folder = server.scratch / str(number)
        trace = Trace(self._running.pop(number), read_events(folder), seconds, _tail(folder / OUTPUT))
        shutil.rmtree(folder, ignore_errors=True)
        for failure in trace.of(Failure):
            if failure.kind == "misuse":
                raise UsageError(failure.error)
            if not failure.site and stacks:  # a fatal signal leaves a dump and no traceback
                failure.traceback = "\n".join(f"{who}:\n{stack}" for who, stack in stacks.items())
        return trace

    def _preload(self, traces: list[Trace]) -> None:
        for footprint in (footprint for trace in traces for footprint in trace.of(Footprint)):
            if footprint.import_seconds > _WORTH_PRELOADING and not self._libraries:
                self._libraries = footprint.libraries
                self._close()

    def _close(self) -> None:
        """End the launchers, with any runs in progress."""
        for hash_seed, server in list(self._servers.items()):
            server.send(None)
            while server.receive()[0] != CLOSED:
                pass
            for number in self._running:
                shutil.rmtree(server.scratch / str(number), ignore_errors=True)
            client.give_back(self._servers.pop(hash_seed))
        self._running.clear()


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as output:
        output.seek(max(0, path.stat().st_size - _OUTPUT_BYTES))
        return output.read().decode(errors="replace")
