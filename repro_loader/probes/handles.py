"""See forked workers read through a file offset or a connection that they inherited from their rank."""

from __future__ import annotations

import io
import os
import socket
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from repro_loader.probes import locks
from repro_loader.probes.context import emit_once, here
from repro_loader.probes.reach import reachable
from repro_loader.trace.events import HandleUse
from repro_loader.trace.fields import is_a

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


_inherited: list[_Handle] = []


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


def before_workers_start(sent: Mapping[str, Any], start: str) -> None:
    found = (_as_handle(path, value) for path, value in reachable(sent)) if start == "fork" else ()
    _inherited[:] = filter(None, found)


@contextmanager
def watching_reads(fetch_number: int) -> Iterator[None]:
    if not _inherited or here.in_rank or fetch_number >= _WATCHED_FETCHES or sys.getprofile():
        yield
        return
    used: list[_Handle] = []
    in_turns: list[bool] = []

    def on_call(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__.startswith(_MOVES) and function.__self__ is not None:
            # Readers that take turns may share an offset, as long as no buffer remembers it.
            locked = any(not lock.identity.startswith("thread:") for lock in locks.held())
            if locked and not isinstance(function.__self__, (io.BufferedIOBase, io.TextIOBase)):
                in_turns.append(True)
            else:
                used.extend(handle for handle in _inherited if handle.target() is function.__self__)

    # Calls show a read that ends at the offset where it began; offsets show a read made from C.
    offsets = [handle.offset() for handle in _inherited]
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        moved = [handle for handle, old in zip(_inherited, offsets, strict=True) if handle.offset() not in (old, None)]
        for handle in (used or moved * (not in_turns))[:1]:
            emit_once(HandleUse(handle.path, handle.description))
