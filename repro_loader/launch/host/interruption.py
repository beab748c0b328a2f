"""Let Ctrl-C or SIGTERM end the runs, and leave the judging of those that were made to go on."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Interrupted(BaseException):
    """Raised only while the host waits for runs."""


class _Interruption:
    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._is_waiting = False

    def _handle(self, number: int, frame: Any) -> None:
        if self.signal:  # The user insists.
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)
        if self._is_waiting:
            raise Interrupted

    @contextmanager
    def expected(self) -> Iterator[None]:
        """For the command, which owns its process. A signal that its parent has had ignored stays so."""
        with ExitStack() as handlers:
            handlers.callback(setattr, self, "signal", None)
            for number in (signal.SIGINT, signal.SIGTERM):
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                    handlers.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            if self.signal:
                raise Interrupted
            yield
        finally:
            self._is_waiting = False


interruption = _Interruption()
