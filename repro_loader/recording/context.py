"""What the probes of one process know about the run, and how they record events."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from repro_loader.history.events import Event
from repro_loader.history.storage import HEARTBEAT, INTACT, encode, event_file
from repro_loader.history.values.fields import WHOLE, Scope
from repro_loader.recording.torch_private import worker_place
from repro_loader.sandbox.model import Sandbox
from repro_loader.settings.mixture import Mixture
from repro_loader.settings.scenario import Scenario

_HEARTBEAT_SECONDS = 0.1


@dataclass
class Context:
    folder: Path = Path()  # for events
    meeting: Path = Path()  # for what all ranks share; another folder only where two servers have made them
    scenario: Scenario = field(default_factory=Scenario)
    scope: Scope = WHOLE
    sections: tuple[str, ...] = ()
    devices: str = ""  # "real", "simulated", or "" where there are none
    has_asked_for_nccl: bool = False
    rank: int = 0
    rank_pid: int = 0  # 0 in the leader, before there are ranks
    supervised: bool = True  # the process is ours, not that of a job that we attached to
    epoch: int = 0
    iterating: bool = False  # the pipeline is built and its first epoch has begun
    skimming: bool = False  # the rank, or this worker, is past the batches that are recorded in detail
    own_loop: bool = False
    plain_loader: bool = False  # nothing lies between the DataLoader and the harness
    muted: bool = False
    can_simulate: bool = True  # devices, on this torch
    mixture: Mixture | None = None
    sandbox: Sandbox | None = None  # None where the pipeline works on the real files
    pass_id: int = 0  # the pass of a script that this spawned process was started for

    @property
    def in_rank(self) -> bool:
        return os.getpid() == self.rank_pid


here = Context()
_thread = threading.local()


def current_pass() -> int:
    return getattr(_thread, "pass_id", here.pass_id)


@contextmanager
def in_pass(pass_id: int) -> Iterator[None]:
    """Mark the events of this thread, and of the workers that it starts."""
    outer, _thread.pass_id = current_pass(), pass_id
    try:
        yield
    finally:
        _thread.pass_id = outer


def _lose_the_record(error: OSError) -> NoReturn:
    """Missing events would be taken for faults of the pipeline. Removing a file works on a full disk too."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT) or not here.supervised:
        raise error
    with suppress(OSError):
        (here.folder / INTACT).unlink()
    os._exit(1)


def open_to_append(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o600)
    except OSError as error:
        _lose_the_record(error)


def write_or_exit(descriptor: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError as error:
        _lose_the_record(error)


class _Journal:
    def __init__(self) -> None:
        self._pid = self._descriptor = 0
        self.open = False
        self._beat = 0.0

    def write(self, line: bytes) -> None:
        if not self.open:  # a hook can outlive its probe, in a lock that was made under it
            return
        if self._pid != os.getpid():
            self._descriptor = open_to_append(event_file(here.folder, os.getpid()))
            self._pid = os.getpid()
        # Unbuffered, because torch terminates slow workers and a hang ends in a kill.
        write_or_exit(self._descriptor, line)

    def close(self) -> None:
        if self._pid == os.getpid():
            os.close(self._descriptor)
        self._pid, self.open = 0, False

    def heartbeat(self) -> None:
        if (now := time.monotonic()) - self._beat > _HEARTBEAT_SECONDS:
            self._beat = now
            self.write(HEARTBEAT)


_journal = _Journal()
heartbeat = _journal.heartbeat  # shows progress where there is no event to record


@contextmanager
def recording(context: Context) -> Iterator[None]:
    vars(here).update(vars(context))
    _journal.open = True
    try:
        yield
    finally:
        _journal.close()
        _emitted.clear()
        vars(here).update(vars(Context()))


def stop_recording() -> None:
    _journal.open = False


def emit(event: Event) -> None:
    if here.muted:
        return heartbeat()
    event.time, event.pid, event.thread = time.monotonic_ns(), os.getpid(), threading.current_thread().name
    event.rank, event.worker, event.pass_id = here.rank, worker_place()[0], current_pass()
    return _journal.write(encode(event))


_emitted: set[tuple[int, int, str]] = set()


def emit_once(event: Event) -> None:
    """Record an event unless this thread has recorded an equal one."""
    key = (threading.get_native_id(), current_pass(), repr(event))
    if key not in _emitted:
        _emitted.add(key)
        emit(event)
