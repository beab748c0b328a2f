"""The host's handle on a warm server. The host itself never imports torch for a check."""

from __future__ import annotations

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from repro_loader.engine.server import BROKEN
from repro_loader.errors import HarnessError

# `-c` puts the current directory on the path, where a file of the user's could shadow one of ours.
_START = "import sys; sys.path[0:1] = []; sys.path.append({!r}); from repro_loader.engine.server import main; main()"
_STOP_SECONDS = 10


class Server:
    def __init__(self, hash_seed: int) -> None:
        if not hasattr(os, "fork"):
            raise HarnessError("repro-loader forks its ranks, and this platform has no fork")
        self.hash_seed = hash_seed
        self.scratch = Path(tempfile.mkdtemp(prefix="repro-loader-"))
        self.used = False
        ours, theirs = socket.socketpair()
        start = _START.format(str(Path(__file__).parents[2]))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), str(self.scratch)],
                env={**os.environ, "PYTHONHASHSEED": str(hash_seed), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the host alone, and the server then cleans up
            )
        self.connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return not self.connection.closed and self._process.poll() is None

    def send(self, message: Any) -> None:
        self.used = True
        with suppress(ConnectionError):  # `receive` says why
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            message = (BROKEN, "it was killed")
        if message[0] == BROKEN:
            self.stop()
            raise HarnessError(f"the server of repro-loader failed: {message[1]}")
        return message

    def stop(self) -> None:
        self.connection.close()
        if not self.used:  # it has no children, and may still be importing torch
            self._process.kill()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


_idle: list[Server] = []


def warm_up(hash_seed: int) -> None:
    """Start a server ahead of need, unless one is waiting."""
    if not any(server.hash_seed == hash_seed and server.alive for server in _idle):
        _idle.append(Server(hash_seed))


def borrow(hash_seed: int) -> Server:
    warm_up(hash_seed)
    server = next(server for server in _idle if server.hash_seed == hash_seed and server.alive)
    _idle.remove(server)
    return server


def give_back(server: Server) -> None:
    _idle.append(server)


@atexit.register
def stop_servers() -> None:
    while _idle:
        _idle.pop().stop()


def _forget_servers() -> None:
    """A forked copy of a connection would keep its server from seeing the host go."""
    while _idle:
        _idle.pop().connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_servers)
