"""Sockets whose path exists only in a run's view.

Only its owner can bind or connect a socket. So the supervisor does that with a new one, and exchanges the two.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import sys
from pathlib import Path

from repro_loader.sandbox.linux import error
from repro_loader.sandbox.supervisor.seccomp import HeldCall

_LONGEST_ADDRESS = 110


def path_in(call: HeldCall, address: int, size: int) -> str:
    """Return "" for an address that is no path."""
    data = call.read(address, min(ctypes.c_uint(size).value, _LONGEST_ADDRESS))
    is_local = int.from_bytes(data[:2], sys.byteorder) == socket.AF_UNIX
    return os.fsdecode(data[2:].partition(b"\0")[0]) if is_local else ""


def replace(call: HeldCall, descriptor: int, action: str, place: str) -> int:
    """`action` is "bind" or "connect"."""
    descriptor = ctypes.c_int(descriptor).value
    flags = call.field(f"fdinfo/{descriptor}", "flags", base=8)
    os.chdir(os.path.dirname(place))  # The whole path may be too long for an address.
    with socket.socket(socket.AF_UNIX, _kind(call, descriptor)) as fresh:
        fresh.setblocking(False)  # The server may itself be waiting for the supervisor.
        getattr(fresh, action)(os.path.basename(place))
        fresh.setblocking(not flags & os.O_NONBLOCK)
        call.hand_over(fresh.detach(), inheritable=not flags & os.O_CLOEXEC, replacing=descriptor)
    return 0


def _kind(call: HeldCall, descriptor: int) -> int:
    inode = os.stat(f"/proc/{call.thread}/fd/{descriptor}").st_ino
    for line in Path(f"/proc/{call.thread}/net/unix").read_bytes().splitlines()[1:]:
        _, _, _, _, kind, _, number, *_ = line.split()
        if int(number) == inode:
            return int(kind, 16)
    raise error(errno.ENOTSOCK)
