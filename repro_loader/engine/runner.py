"""Run scenarios of one target, side by side where that is safe, and return their traces."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any

import psutil

from repro_loader.engine import client
from repro_loader.engine.job import Job
from repro_loader.engine.messages import Ended, Start
from repro_loader.errors import HarnessError, UsageError
from repro_loader.scenario.options import Options
from repro_loader.scenario.platform import CAN_FORK, START_METHODS
from repro_loader.scenario.profiles import USUAL_PROCESSES
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Failure, Hang, Imports, Library, SectionVisit, SideEffect
from repro_loader.trace.files import read_events
from repro_loader.trace.trace import Trace

_WORTH_PRELOADING = 0.01  # seconds of importing in each rank

_numbers = itertools.count()


def usable_cores() -> int:
    return (len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else os.cpu_count()) or 1


class Runner:
    """A context manager. Nothing that it started outlives it, apart from idle warm servers."""

    def __init__(self, target: Any, options: Options, virtual: list[Scenario] | None = None) -> None:
        """With `virtual`, each run's one rank goes through those scenarios on virtual ranks."""
        self._options = options
        self._job = Job.pack(target, options, virtual)
        self._servers: dict[int, client.Server] = {}
        self._libraries: list[Library] = []
        self._unsafe_libraries: frozenset[str] = frozenset()
        self._stopped_at: set[str] = set()
        self._knows_imports = False
        self._running: dict[int, Scenario] = {}
        # Each xdist worker has a server of its own.
        self._side_by_side = max(1, usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
        self.hung = False

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None or issubclass(kind, UsageError):
                self._cancel()
                for server in list(self._servers.values()):
                    server.wait_until_prepared()
                    client.give_back(self._servers.pop(server.hash_seed))
        finally:
            for server in self._servers.values():
                server.stop()

    def warm_up(self, hash_seed: int) -> client.Server:
        """Have a server with this hash seed start on the job, without waiting for it."""
        if hash_seed not in self._servers:
            self._servers[hash_seed] = client.borrow(hash_seed)
            self._servers[hash_seed].prepare(self._job, self._libraries, same_job=False)
        return self._servers[hash_seed]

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
            if not self._knows_imports and not self._learn_imports(trace):
                waiting.insert(0, trace.scenario)
                continue
            if self._side_by_side > 1 and any(map(trace.of, (SideEffect, SectionVisit))):
                # The pipeline shares something outside its run, so runs may have disturbed each other.
                self._side_by_side = 1
                if together:
                    waiting = [*(each.scenario for each in (*traces, trace)), *self._running.values(), *waiting]
                    traces = []
                    self._cancel()
                    continue
            self.hung = bool(trace.of(Hang))
            traces.append(trace)
            on_trace(trace)
        return traces

    def _has_room(self, scenario: Scenario) -> bool:
        processes = sum(each.processes for each in (scenario, *self._running.values()))
        spare = self._knows_imports and len(self._running) < self._side_by_side and processes <= USUAL_PROCESSES
        return spare or not self._running

    def _start(self, scenario: Scenario) -> None:
        scenario.validate()
        if scenario.start not in START_METHODS:
            raise UsageError(f"start: this platform has no {scenario.start}")
        counts = (scenario.ranks, *(scenario.resume_on or ())[:1])
        groups = {ranks: self._options.groups(ranks) for ranks in counts}
        server = self.warm_up(scenario.hash_seed)
        while not server.wait_until_prepared():
            server.prepare(self._job, [], same_job=True)
        self._running[number := next(_numbers)] = scenario
        server.send(Start(number, scenario, groups, None if self._knows_imports else self._unsafe_libraries))

    def _collect(self) -> Trace:
        busy = [self._servers[seed] for seed in {scenario.hash_seed for scenario in self._running.values()}]
        ready = wait([server.connection for server in busy])
        server = next(server for server in busy if server.connection in ready)
        ended: Ended = server.receive()
        scenario, folder = self._running.pop(ended.number), server.scratch / str(ended.number)
        if ended.obstacle:
            raise HarnessError(ended.obstacle)
        events, groups = read_events(folder) + ended.events, self._options.groups(scenario.ranks)
        trace = Trace(scenario, events, ended.seconds, ended.output, groups)
        shutil.rmtree(folder, ignore_errors=True)
        for failure in trace.of(Failure):
            if failure.kind == "misuse":
                raise UsageError(failure.error)
            if not failure.site and ended.stacks:  # a fatal signal leaves a dump and no traceback
                failure.traceback = "\n".join(f"{who}:\n{stack}" for who, stack in ended.stacks.items())
        return trace

    def _learn_imports(self, trace: Trace) -> bool:
        """Have the launchers import what the first run did. Return False if it stopped for that, and must be redone."""
        imports = next(iter(trace.of(Imports)), Imports([], 0))
        worthwhile = CAN_FORK and (imports.stopped_at or imports.seconds > _WORTH_PRELOADING)
        if worthwhile and imports.libraries and not self._preload(imports.libraries, trace.scenario.hash_seed):
            self._unsafe_libraries |= {imports.stopped_at}
        self._knows_imports = not imports.stopped_at
        if imports.stopped_at in self._stopped_at:  # preloading has not kept the rank from importing it
            self._unsafe_libraries |= {imports.stopped_at}
        self._stopped_at.add(imports.stopped_at)
        return self._knows_imports

    def _preload(self, libraries: list[Library], hash_seed: int) -> bool:
        """Return whether they were safe to fork after. The servers import side by side, and one is waited for."""
        for server in self._servers.values():
            server.wait_until_prepared()
            server.prepare(self._job, self._libraries + libraries, same_job=True)
        if safe := self._servers[hash_seed].wait_until_prepared():
            self._libraries += libraries
        for server in self._servers.values() if not safe else ():
            server.wait_until_prepared()
            server.prepare(self._job, self._libraries, same_job=False)
        return safe

    def _cancel(self) -> None:
        for hash_seed in {scenario.hash_seed for scenario in self._running.values()}:
            self._servers[hash_seed].cancel_runs()
            for number in self._running:  # one may have ended just before
                shutil.rmtree(self._servers[hash_seed].scratch / str(number), ignore_errors=True)
        self._running.clear()
