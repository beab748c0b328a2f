"""Background threads that end with the iteration that started them."""

from __future__ import annotations

import atexit
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

# A thread that is blocked in the user's code cannot be interrupted. After this long it is left to end by itself.
_JOIN_SECONDS = 5.0
# A wait this long for such a thread is probably not a slow read, and should not look like a hang without a cause.
_SECONDS_TO_WARN = 60.0


class Threads:
    """A context manager that, on exit, sets ``is_stopping``, wakes the threads that wait on ``changed``, and joins."""

    def __init__(self) -> None:
        self.changed, self.is_stopping = threading.Condition(), False
        self._threads: list[threading.Thread] = []
        self._pid = os.getpid()

    def start(self, name: str, target: Callable[..., None], *args: Any) -> None:
        thread = threading.Thread(target=target, args=args, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def __enter__(self) -> None:
        # A daemon thread that is still inside torch when the interpreter ends aborts the process.
        atexit.register(self.stop_and_join)

    def __exit__(self, *exception: object) -> None:
        atexit.unregister(self.stop_and_join)
        self.stop_and_join()

    def stop_and_join(self) -> None:
        # A forked child has none of the threads, and may have copied a lock that one of them held.
        if os.getpid() != self._pid or self.is_stopping:
            return
        with self.changed:
            self.is_stopping = True
            self.changed.notify_all()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            # The garbage collector can finalise an abandoned iteration in any thread.
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def wait_until_ended(self) -> None:
        """Wait, without limit, for threads that were told to stop. The next pass must not read beside them."""
        if os.getpid() != self._pid or not self.is_stopping:
            return
        for thread in self._threads:
            thread.join(_SECONDS_TO_WARN)
            if thread.is_alive():
                warnings.warn(
                    f"still waiting for a read that {thread.name} began in an abandoned pass; give the source a "
                    "time-out if its reads can block for ever",
                    stacklevel=2,
                )
                thread.join()
