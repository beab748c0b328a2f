"""See forked workers read through a file offset or a connection that they inherited from their rank."""

from __future__ import annotations

import io
import os
import socket
import stat
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from repro_loader.history.events import HandleUse
from repro_loader.history.values.fields import is_a
from repro_loader.recording.context import emit_once, here
from repro_loader.recording.hooks import Probe
from repro_loader.recording.reach import reachable
from repro_loader.recording.timing import locks
from repro_loader.recording.torch_private import Fetcher, start_method

_WATCHED_FETCHES = 4
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_MOVES = ("read", "seek", "lseek", "recv", "send", "execute", "cursor", "fetch", "peek")


@dataclass
class _Handle:
    path: str
    description: str
    target: Callable[[], Any]  # gives None once the object is gone
    descriptor: int | None = None

    def offset(self) -> int | None:
        target = self.target()
        if self.descriptor is None or target is None or getattr(target, "closed", False):
            return None
        try:
            return os.lseek(self.descriptor, 0, os.SEEK_CUR)
        except OSError:  # the worker closed it
            return None


def _is_data_file(descriptor: int) -> bool:
    import fcntl

    try:
        flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
    except (OSError, OverflowError):
        return False
    return stat.S_ISREG(status.st_mode) and not flags & (os.O_WRONLY | os.O_APPEND)


def _as_handle(path: str, value: Any) -> _Handle | None:
    if type(value) in _FILES:
        try:
            descriptor = value.fileno()
        except (OSError, ValueError):  # closed, or a wrapper around memory
            return None
        return (
            _Handle(path, f"the file {value.name}", weakref.ref(value), descriptor)
            if _is_data_file(descriptor)
            else None
        )
    if type(value) is int and value > 2 and path.rpartition(".")[2].strip("_").endswith(("fd", "descriptor", "fileno")):
        return _Handle(path, f"descriptor {value}", lambda: value, value) if _is_data_file(value) else None
    if issubclass(type(value), socket.socket) and value.type == socket.SOCK_STREAM:
        return _Handle(path, "a socket", weakref.ref(value))
    if is_a(value, "sqlite3", "Connection") or is_a(value, "sqlite3", "Cursor"):
        return _Handle(path, "an SQLite connection", lambda: value)  # it takes no weak reference
    return None


class HandleProbe(Probe):
    """Calls show a read that ends at the offset where it began, and offsets show a read made from C."""

    name = "handles"

    def __init__(self) -> None:
        self._inherited: list[_Handle] = []
        self._offsets: list[int | None] | None = None  # while a fetch is watched
        self._used: list[_Handle] = []
        self._takes_turns = False

    def pass_begins(self, loader: DataLoader[Any], sent: Mapping[str, Any]) -> None:
        if loader.num_workers:
            found = reachable(sent) if start_method(loader) == "fork" else ()
            self._inherited = [handle for path, value in found if (handle := _as_handle(path, value))]

    def before_fetch(self, fetcher: Fetcher, indices: Any, number: int) -> None:
        if self._inherited and not here.in_rank and number < _WATCHED_FETCHES and not sys.getprofile():
            self._offsets, self._used, self._takes_turns = [handle.offset() for handle in self._inherited], [], False
            sys.setprofile(self._on_call)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__.startswith(_MOVES) and function.__self__ is not None:
            # Readers that take turns may share an offset, as long as no buffer remembers it.
            locked = any(not lock.identity.startswith(locks.OF_ONE_PROCESS) for lock in locks.held())
            if locked and not isinstance(function.__self__, (io.BufferedIOBase, io.TextIOBase)):
                self._takes_turns = True
            else:
                self._used += [handle for handle in self._inherited if handle.target() is function.__self__]

    def after_fetch(self, number: int) -> None:
        if self._offsets is None:
            return
        sys.setprofile(None)
        offsets, self._offsets = zip(self._inherited, self._offsets, strict=True), None
        moved = [handle for handle, old in offsets if handle.offset() not in (old, None) and not self._takes_turns]
        for handle in (self._used or moved)[:1]:
            emit_once(HandleUse(handle.path, handle.description))
