"""One pass over a source: a thread reads ahead and fills a bounded backlog for each consumer."""

import atexit
import math
import os
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

# How often a blocked reader looks at the clock.
_STALL_CHECK_SECONDS = 0.1
# A thread that is blocked in the user's code cannot be interrupted. After this long it is left to end by itself.
_JOIN_SECONDS = 5.0
# A wait this long for such a thread is probably not a slow read, and should not look like a hang without a cause.
_SECONDS_TO_WARN = 60.0


class Dispatcher:
    """The next item is loaded once no backlog is longer than ``buffer_size``. Leaving ``with`` ends the threads."""

    def __init__(self, consumers: int = 0, buffer_size: int = 0, stall_timeout: float = math.inf) -> None:
        self._changed, self.is_stopping = threading.Condition(), False
        self._threads: list[threading.Thread] = []
        self._pid = os.getpid()
        self._buffer_size, self._stall_timeout = buffer_size, stall_timeout
        self._backlogs: dict[int, deque[Any]] = {consumer: deque() for consumer in range(consumers)}
        self._hungry: set[int] = set()
        self._has_ended = False
        # Only the time since then counts as a stall: while the trainer is busy, full backlogs are normal.
        self.trainer_waiting_since = math.inf
        self.error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a loader has no pass under way.
        return Dispatcher, ()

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
        # The loader keeps this object until its next pass.
        for backlog in list(self._backlogs.values()):
            backlog.clear()

    def stop_and_join(self) -> None:
        # A forked child has none of the threads, and may have copied a lock that one of them held.
        if os.getpid() != self._pid or self.is_stopping:
            return
        with self._changed:
            self.is_stopping = True
            self._changed.notify_all()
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

    def read(self, deliveries: Iterator[tuple[Any, set[int]]]) -> None:
        """Hand out items until they end or fail, or no consumer is left. This is the reading thread's body."""
        try:
            for item, recipients in deliveries:
                with self._changed:
                    for consumer in recipients & self._backlogs.keys():
                        self._backlogs[consumer].append(item)
                    # Or each item would stay alive until the next has been loaded.
                    del item
                    self._changed.notify_all()
                    self._wait_for_room()
                if self.is_stopping or not self._backlogs:
                    break
        except BaseException as error:
            # Frames in the traceback would keep a loader's workers alive until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            self.error = error
        finally:
            del deliveries
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def wait_for_item(self, consumer: int) -> Any:
        """Return the consumer's next item, or ``None`` when no more will come."""
        with self._changed:
            self._hungry.add(consumer)
            self._changed.wait_for(lambda: self._backlogs[consumer] or self._has_ended or self.is_stopping)
            self._hungry.discard(consumer)
            self._changed.notify_all()
            return self._backlogs[consumer].popleft() if self._backlogs[consumer] and not self.is_stopping else None

    def retire(self, consumer: int) -> None:
        """Stop keeping items for a consumer that has finished or died."""
        with self._changed:
            del self._backlogs[consumer]
            self._changed.notify_all()

    def raise_any_error(self) -> None:
        """Raise the source's error, and keep no reference to it, which would form a cycle with its traceback."""
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None

    def _wait_for_room(self) -> None:
        blocked_since = time.monotonic()
        while full := [consumer for consumer, backlog in self._backlogs.items() if len(backlog) > self._buffer_size]:
            if self.is_stopping:
                return
            stalled = time.monotonic() - max(self.trainer_waiting_since, blocked_since)
            if stalled > self._stall_timeout and (starved := self._hungry.difference(full)):
                raise TimeoutError(
                    f"workers {sorted(full)} took no item for stall_timeout={self._stall_timeout:g} s while "
                    f"workers {sorted(starved)} waited for more. Either they are stuck, or the workers use "
                    f"items at such different rates that buffer_size={self._buffer_size} is too small"
                )
            self._changed.wait(_STALL_CHECK_SECONDS)
