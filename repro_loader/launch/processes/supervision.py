"""One run, as its launcher sees it: its progress, its limits and its end."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from stat import S_ISREG
from typing import Any

import psutil

from repro_loader.history.events import Event, Failure, Hang, Sandboxed, SharedMemoryFull
from repro_loader.history.storage import INTACT, OUTPUT, PATTERN
from repro_loader.launch import memory
from repro_loader.launch.processes import reaping, stacks
from repro_loader.launch.processes.leader import leader_main
from repro_loader.launch.processes.messages import Ended, Start
from repro_loader.launch.targets.job import Job
from repro_loader.recording.resources.census import SHARED_MEMORY, live_segments
from repro_loader.sandbox.entering import with_the_best_way
from repro_loader.sandbox.model import Sandbox, Way
from repro_loader.sandbox.scratch import remove_tree
from repro_loader.settings.limits import MAX_TRACE_BYTES, MAX_VIRTUAL_TRACE_BYTES
from repro_loader.settings.platform import CAN_FORK, USUAL_START

TICK = 0.1
_KEPT_OUTPUT = 4000
_MOST_OUTPUT = 2**20  # on disk
_NEARLY_FULL = 2**20
_PATIENCE_WITH_WORK = 5  # Computing may be one long step or an endless loop, so it gets this many time-outs.
_MOST_FILES = 200  # of those that a run has written, in its record


class _IdleClock:
    """Counts the time without progress in which the run could have made some, so that a slow machine is no hang."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._looked = time.monotonic()
        self._excused: dict[int, float] = {}

    def tick(self, leader: int, progressed: bool) -> None:
        # A longer gap means that the launcher stood still too, as in a suspended machine.
        elapsed, self._looked = min(time.monotonic() - self._looked, 5 * TICK), time.monotonic()
        if progressed:
            self.seconds, self._excused = 0, {}
            return
        before, self._excused = self._excused, _seconds_excused(leader) if self.seconds > 2 * TICK else {}
        excused = max((seconds - before.get(pid, seconds) for pid, seconds in self._excused.items()), default=0)
        self.seconds += max(elapsed - excused, elapsed / 20)  # code that spins in many processes must still end


def _seconds_excused(leader: int) -> dict[int, float]:
    """Return for each process of a run its wait for a core, which only Linux tells, and most of its computing."""
    excused = {}
    for process in reaping.family_of(leader):
        with suppress(psutil.Error, OSError, IndexError):
            times = process.cpu_times()
            excused[process.pid] = (times.user + times.system) * (1 - 1 / _PATIENCE_WITH_WORK)
            excused[process.pid] += int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9
    return excused


def _is_full(folder: Path) -> bool:
    return folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL


def _written(sandbox: Sandbox) -> dict[str, int]:
    """Return when the files were last written, on the monotonic clock."""
    offset, files = time.time_ns() - time.monotonic_ns(), itertools.islice(sandbox.changed_files(), _MOST_FILES)
    return {path: status.st_ctime_ns - offset for path, status in files if S_ISREG(status.st_mode) and status.st_size}


class Run:
    def __init__(self, job: Job, request: Start, folder: Path) -> None:
        self._job, self._request, self._folder = job, request, folder
        self.number = request.number
        # A part that waits for another one is not stuck while that makes progress.
        self._watched = request.part.folders if request.part else (folder,)
        self._began = self._ticked = time.monotonic()
        self._idle, self._room = _IdleClock(), memory.available()
        self._written, self._earlier_output = 0, b""
        self._events: list[Event] = []
        self._obstacle = ""
        self._tidy = False  # it got to its end, and left no process behind

    def start(self, inherited: list[Any]) -> Ended | None:
        """Return an answer for the host if the run cannot start. The leader closes the connections in `inherited`."""
        context: Any = multiprocessing.get_context(USUAL_START)
        try:
            for folder in self._watched:
                folder.mkdir(exist_ok=True)
            (self._folder / INTACT).touch()
            if self._request.sandbox:
                self._request.sandbox = with_the_best_way(self._request.sandbox)
        except OSError:
            return Ended(self._request.number, 0, "", {}, obstacle=self._lost_scratch())
        self.done, theirs = context.Pipe()
        unwanted = [*inherited, self.done] if CAN_FORK else []
        arguments = (self._job, self._request, self._folder, theirs, unwanted)
        self._leader = context.Process(target=leader_main, args=arguments)
        with theirs:
            self._leader.start()
        return None

    def is_over(self) -> bool:
        code = None
        with suppress(EOFError, ConnectionError):
            if self.done.poll():
                if isinstance(answer := self.done.recv(), bool):
                    self._tidy = answer
                    return True
                code = answer  # A supervisor tells how the leader ended.
        if code is not None or (code := self._leader.exitcode) is not None:
            self._events.append(Failure("setup", f"the process {reaping.describe_exit(code)}", kind="died"))
            return True
        if time.monotonic() - self._ticked < TICK:
            return False
        self._ticked = time.monotonic()
        self._trim_output()
        with suppress(FileNotFoundError):
            files = [path for folder in self._watched for path in folder.glob(PATTERN)]
            before, self._written = self._written, sum(path.stat().st_size for path in files)
            self._idle.tick(self._leader.pid, progressed=self._written != before)
        if self._written > (most := MAX_VIRTUAL_TRACE_BYTES if "virtual" in self._job.roles else MAX_TRACE_BYTES):
            self._obstacle = f"one run recorded more than {most >> 20} MB of events; lower max_batches"
        elif (room := memory.available()) < min(memory.RESERVE, self._room // 2):
            reason = f"it was ended with {memory.gigabytes(room)} of memory left, out of {memory.gigabytes(self._room)}"
            self._events.append(Failure("build", reason, kind="no-memory"))
        elif self._idle.seconds > self._job.timeout:
            self._events.append(Hang(stacks.ask_for(reaping.family_of(self._leader.pid), self._folder)))
        return bool(self._obstacle or self._events)

    def end(self, others: Sequence[Run]) -> Ended:
        """Clean up, apart from the folder, which the host has yet to read."""
        seconds = time.monotonic() - self._began
        if not (self._folder / INTACT).exists() or (_is_full(self._folder) and not self._tidy):
            self._obstacle = self._lost_scratch()
        if _is_full(SHARED_MEMORY):
            self._events.append(SharedMemoryFull())
        self._end_processes(others)
        if (sandbox := self._request.sandbox) and self._folder == self._watched[0]:
            self._events.append(Sandboxed(sandbox.way.value, int(self._began * 1e9), _written(sandbox)))
        for event in self._events:
            event.time = time.monotonic_ns()
        output = (self._earlier_output + self._output_tail())[-_KEPT_OUTPUT:].decode(errors="replace")
        return Ended(self._request.number, seconds, output, stacks.dumped(self._folder), self._events, self._obstacle)

    def discard(self, others: Sequence[Run]) -> None:
        self._end_processes(others)
        remove_tree(self._folder)

    def _end_processes(self, others: Sequence[Run]) -> None:
        is_supervised = bool(self._request.sandbox and self._request.sandbox.way is Way.SUPERVISOR)
        is_alone = self._tidy and not is_supervised  # A supervisor stands for the leader, which is its child.
        family = [] if is_alone else reaping.family_of(self._leader.pid)[1:]
        if is_supervised:  # The cleaners among them can do nothing once the supervisor is gone.
            reaping.end_and_let_cleaners_finish(family)
        self._leader.kill()
        self._leader.join()
        self._leader.close()
        self.done.close()
        if not is_alone:
            # Without fork, the launcher has a resource tracker of its own among its children.
            tracker = getattr(vars(resource_tracker)["_resource_tracker"], "_pid", None)
            reaping.end_descendants([tracker, *(other._leader.pid for other in others)], also=family)
        for segment in live_segments(self._folder):
            segment.unlink(missing_ok=True)

    def _lost_scratch(self) -> str:
        temporary = self._folder.parent.parent
        what = "is full" if self._folder.parent.is_dir() else "was emptied"
        return f"the temporary folder {temporary} {what}, so a run could not be recorded; TMPDIR chooses another"

    def _output_tail(self) -> bytes:
        with suppress(FileNotFoundError), (self._folder / OUTPUT).open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_OUTPUT))
            return output.read(_KEPT_OUTPUT)
        return b""

    def _trim_output(self) -> None:
        with suppress(OSError):
            if (self._folder / OUTPUT).stat().st_size > _MOST_OUTPUT:
                self._earlier_output = self._output_tail()
                os.truncate(self._folder / OUTPUT, 0)
