"""Run scenarios of one target, side by side where that is safe, and return their traces."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from repro_loader.errors import HarnessError, UsageError
from repro_loader.history.events import Devices, Failure, Finished, Hang, Imports, Library, SectionVisit, SideEffect
from repro_loader.history.storage import History, read_events
from repro_loader.history.trace import Trace
from repro_loader.launch import memory
from repro_loader.launch.host import client
from repro_loader.launch.host.forecast import Forecast
from repro_loader.launch.host.interruption import Interrupted, interruption
from repro_loader.launch.host.sandboxes import Sandboxes, leave_out_results, with_refusals_for_failures
from repro_loader.launch.processes.messages import Abort, Ended, Part, Start
from repro_loader.launch.processes.ports import free_port
from repro_loader.launch.targets.job import Job
from repro_loader.sandbox.model import Sandbox
from repro_loader.sandbox.scratch import remove_tree
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import (
    OTHER_HASH_SEED,
    Join,
    MixHashSeeds,
    Perturbation,
    Rerun,
    ResumeOn,
    Scout,
)
from repro_loader.settings.platform import CAN_FORK, START_METHODS, usable_cores
from repro_loader.settings.profiles import USUAL_PROCESSES
from repro_loader.settings.scenario import Scenario

_WORTH_PRELOADING = 0.01  # seconds of importing in each rank

_numbers = itertools.count()


# It is called with the number of runs done, the number known so far, and the latest scenario.
Progress = Callable[[int, int, Scenario], None]


@dataclass
class _Run:
    scenario: Scenario
    hash_seeds: tuple[int, ...]  # of the servers that make its ranks
    ended: dict[int, Ended] = field(default_factory=dict)  # by hash seed


def _must_run_alone(trace: Trace) -> bool:
    """Tell whether runs may have disturbed each other, through something that they share or through memory."""
    lacked_memory = any(failure.kind == "no-memory" for failure in trace.of(Failure))
    has_real_devices = any(not devices.simulated for devices in trace.of(Devices))
    # A script fills its devices, and saves its results in ways that Python does not see.
    is_exposed = trace.built.kind == "script" and (has_real_devices or trace.is_unprotected)
    return lacked_memory or is_exposed or bool(trace.of(SideEffect) or trace.of(SectionVisit))


class Runner:
    """A context manager. Nothing that it started outlives it, apart from idle warm servers."""

    def __init__(
        self,
        target: Any,
        options: Options,
        progress: Progress | None = None,
        virtual: list[Scenario] | None = None,
        files: dict[str, bytes | None] | None = None,
    ) -> None:
        """With `virtual`, each run's one rank goes through those scenarios on virtual ranks. `files` are a job's."""
        self._options, self._progress, self._done = options, progress, 0
        self.target, self._job = target, Job.pack(target, options, virtual)
        self._job.files = files or {}
        self._servers: dict[int, client.Server] = {}
        self._libraries: list[Library] = []
        self._unsafe_libraries: frozenset[str] = frozenset()
        self._stopped_at: set[str] = set()
        self._knows_imports = False
        self._running: dict[int, _Run] = {}
        self._spent: list[Path] = []  # the folders of runs that have been read
        self._hanging_experiments: set[type[Perturbation]] = set()
        # Each xdist worker has a server of its own.
        self._side_by_side = max(1, usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
        self.hung = False
        self.budget: float | None = None  # seconds, after which no run is started
        self.unstarted: list[Scenario] = []
        self._began: float | None = None  # when start-up was over
        self._needs, self._room = memory.Needs(), memory.available()
        self._first_ended: dict[tuple[int, int], float] = {}  # by rank and worker count, on the wall clock
        self._sandboxes = None if options.in_place else Sandboxes(self._job.directory)
        if options.in_place:
            self._side_by_side = 1
        self.forecast = Forecast(self._side_by_side, options.budget)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None or issubclass(kind, UsageError):
                self._cancel()
                self._remove_spent_folders()
                for server in list(self._servers.values()):
                    server.wait_until_prepared()
                    client.give_back(self._servers.pop(server.hash_seed))
        finally:
            for server in self._servers.values():
                server.stop()
            if self._sandboxes:
                self._sandboxes.close()

    def warm_up(self, hash_seed: int) -> client.Server:
        """Have a server with this hash seed start on the job, without waiting for it."""
        if hash_seed not in self._servers:
            self._servers[hash_seed] = client.borrow(hash_seed)
            self._prepare(self._servers[hash_seed], self._libraries, same_job=False)
        return self._servers[hash_seed]

    def _prepare(self, server: client.Server, libraries: list[Library], *, same_job: bool) -> None:
        server.prepare(self._job, libraries, self._sandbox([server.scratch / "imports"]), same_job=same_job)

    def _sandbox(self, folders: Sequence[Path]) -> Sandbox | None:
        return self._sandboxes.for_run(folders) if self._sandboxes else None

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        """Return a trace for each scenario, or fewer after a hang or an interruption, which end the work."""
        waiting = self._without_hanging(scenarios)
        places = {scenario: number for number, scenario in enumerate(waiting)}
        traces: list[Trace] = []
        try:
            with interruption.waiting():
                self._run_all(waiting, traces)
        except Interrupted:
            self._running.clear()
            while self._servers:
                self._servers.popitem()[1].stop()
        # Which of two equal runs is the witness must not depend on which ended first.
        return sorted(traces, key=lambda trace: places.get(trace.scenario, len(places)))

    def _run_all(self, waiting: list[Scenario], traces: list[Trace]) -> None:
        together = False
        while not self.hung:
            while waiting and self._can_start(waiting[0]):
                if refusal := self._refusal(scenario := waiting.pop(0)):
                    traces.append(refusal)
                elif self._is_out_of_time():
                    self.unstarted.append(scenario)
                else:
                    self._start(scenario)
                    together = together or len(self._running) > 1
            if not self._running:
                return
            trace, must_redo = self._collect()
            if must_redo or (not self._knows_imports and not self._learn_imports(trace)):
                waiting.insert(0, trace.scenario)
                continue
            if self._side_by_side > 1 and _must_run_alone(trace):
                self._side_by_side = 1
                if together:
                    running = [run.scenario for run in self._running.values()]
                    waiting = [*(each.scenario for each in (*traces, trace)), *running, *waiting]
                    self._done -= len(traces)
                    traces.clear()
                    self._cancel()
                    continue
            self._learn_from(trace)
            waiting = self._without_hanging(waiting)
            traces.append(trace)
            self._done += 1
            self.forecast.note(trace.scenario, [*waiting, *(run.scenario for run in self._running.values())])
            if self._progress:
                self._progress(self._done, self._done + len(waiting) + len(self._running), trace.scenario)

    def _without_hanging(self, scenarios: Iterable[Scenario]) -> list[Scenario]:
        return [each for each in scenarios if each.has(Join) or not each.has(*self._hanging_experiments)]

    def _learn_from(self, trace: Trace) -> None:
        scenario = trace.scenario
        self._began = self._began or time.monotonic() - trace.seconds
        self._needs.learn(trace)
        if not (scenario.is_experiment or scenario.has(Scout)):
            self._first_ended.setdefault((scenario.ranks, scenario.workers), time.time())
        if trace.of(Hang) and not scenario.has(Join):  # The members of a group will show which of them hangs.
            self.hung = not scenario.is_experiment
            self._hanging_experiments |= {type(each) for each in scenario.perturbations if each.is_experiment}

    def _is_out_of_time(self) -> bool:
        return bool(self.budget and self._began and time.monotonic() - self._began >= self.budget)

    def _can_start(self, scenario: Scenario) -> bool:
        if not self._running:
            self._room = memory.available()
            return True
        together = [scenario, *(run.scenario for run in self._running.values())]
        has_cores = len(together) <= self._side_by_side and sum(each.processes for each in together) <= USUAL_PROCESSES
        has_memory = sum(map(self._needs.of, together)) + memory.RESERVE <= self._room
        return self._knows_imports and has_cores and has_memory

    def _refusal(self, scenario: Scenario) -> Trace | None:
        """Return the trace of a run that would not fit in memory even by itself."""
        if (needed := self._needs.of(scenario)) <= self._room - min(memory.RESERVE, self._room // 2):
            return None
        reason = f"it would take about {memory.gigabytes(needed)} of memory, and {memory.gigabytes(self._room)} is free"
        failure = Failure("build", reason, kind="no-memory")
        return Trace(History(scenario, [failure], groups=self._options.groups(scenario.ranks)))

    def _wait_for_another_second(self, scenario: Scenario) -> None:
        """A seed from `int(time.time())` shows only if the rerun begins in another second than its first run."""
        if scenario.has(Rerun) and (ended := self._first_ended.get((scenario.ranks, scenario.workers))):
            time.sleep(min(1, max(0, int(ended) + 1 - time.time())))

    def _start(self, scenario: Scenario) -> None:
        scenario.validate()
        if scenario.start not in START_METHODS:
            raise UsageError(f"start: this platform has no {scenario.start}")
        counts = (scenario.ranks, (scenario.get(ResumeOn) or scenario).ranks)
        groups = {ranks: self._options.groups(ranks) for ranks in counts}
        is_mixed = scenario.has(MixHashSeeds) and scenario.ranks > 1
        run, number = _Run(scenario, (1, OTHER_HASH_SEED) if is_mixed else (scenario.hash_seed,)), next(_numbers)
        servers = [self.warm_up(hash_seed) for hash_seed in run.hash_seeds]
        for server in servers:
            while not server.wait_until_prepared():
                self._prepare(server, [], same_job=True)
        self._wait_for_another_second(scenario)
        self._running[number] = run
        folders, port = tuple(server.scratch / str(number) for server in servers), free_port() if is_mixed else 0
        for place, server in enumerate(servers):
            unsafe = None if self._knows_imports else self._unsafe_libraries
            part = Part(place, folders, port) if is_mixed else None
            server.send(Start(number, scenario, groups, unsafe, part, self._sandbox(folders)))

    def _next_to_end(self) -> int:
        """Wait until every part of some run has ended, and return the run's number."""
        while True:
            seeds = {seed for run in self._running.values() for seed in run.hash_seeds if seed not in run.ended}
            ready = wait([self._servers[seed].connection for seed in seeds])
            server = next(self._servers[seed] for seed in seeds if self._servers[seed].connection in ready)
            ended: Ended = server.receive()
            run = self._running[ended.number]
            run.ended[server.hash_seed] = ended
            if len(run.ended) == len(run.hash_seeds):
                return ended.number
            if not any(isinstance(event, Finished) for event in read_events(server.scratch / str(ended.number))):
                for seed in set(run.hash_seeds) - run.ended.keys():
                    self._servers[seed].send(Abort(ended.number))

    def _collect(self) -> tuple[Trace, bool]:
        """Return the next trace, and whether its run must be made again in another kind of sandbox."""
        self._remove_spent_folders()  # The next runs have been started, so nothing waits for this.
        run = self._running.pop(number := self._next_to_end())
        parts, folders = (
            list(run.ended.values()),
            [self._servers[seed].scratch / str(number) for seed in run.hash_seeds],
        )
        if obstacle := next((part.obstacle for part in parts if part.obstacle), ""):
            raise HarnessError(obstacle)
        events = read_events(*folders) + [event for part in parts for event in part.events]
        output, groups = "".join(part.output for part in parts), self._options.groups(run.scenario.ranks)
        must_redo = bool(self._sandboxes and self._sandboxes.give_up_the_overlay_after(events, output))
        events = with_refusals_for_failures(events, output)
        if self._job.script:
            leave_out_results(events)
        stacks = {who: stack for part in parts for who, stack in part.stacks.items()}
        self._spent += folders
        for failure in (event for event in events if isinstance(event, Failure)):
            if failure.kind == "misuse":
                raise UsageError(failure.error)
            if not failure.site and stacks:  # a fatal signal leaves a dump and no traceback
                failure.traceback = "\n".join(f"{who}:\n{stack}" for who, stack in stacks.items())
        return Trace(History(run.scenario, events, max(part.seconds for part in parts), output, groups)), must_redo

    def _remove_spent_folders(self) -> None:
        while self._spent:
            remove_tree(self._spent.pop())

    def _learn_imports(self, trace: Trace) -> bool:
        """Have the launchers import what the first run did. Return False if it stopped for that, and must be redone."""
        imports = next(iter(trace.of(Imports)), Imports([], 0))
        worthwhile = CAN_FORK and (imports.stopped_at or imports.seconds > _WORTH_PRELOADING)
        if worthwhile and imports.libraries and not self._preload(imports.libraries, trace.scenario.hash_seed):
            self._unsafe_libraries |= {imports.stopped_at}
        self._knows_imports = not imports.stopped_at and imports.are_all
        if imports.stopped_at in self._stopped_at:  # preloading has not kept the rank from importing it
            self._unsafe_libraries |= {imports.stopped_at}
        self._stopped_at.add(imports.stopped_at)
        return not imports.stopped_at

    def _preload(self, libraries: list[Library], hash_seed: int) -> bool:
        """Return whether they were safe to fork after. The servers import side by side, and one is waited for."""
        for server in self._servers.values():
            server.wait_until_prepared()
            self._prepare(server, self._libraries + libraries, same_job=True)
        if safe := self._servers[hash_seed].wait_until_prepared():
            self._libraries += libraries
        for server in self._servers.values() if not safe else ():
            server.wait_until_prepared()
            self._prepare(server, self._libraries, same_job=False)
        return safe

    def _cancel(self) -> None:
        hash_seeds = {hash_seed for run in self._running.values() for hash_seed in run.hash_seeds}
        for hash_seed in hash_seeds:
            self._servers[hash_seed].cancel_runs()
        for hash_seed in hash_seeds:
            for number in self._running:  # one may have ended just before
                remove_tree(self._servers[hash_seed].scratch / str(number))
        self._running.clear()
