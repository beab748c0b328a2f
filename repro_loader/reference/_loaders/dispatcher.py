"""One pass over a source: a thread reads ahead and fills a bounded backlog for each consumer."""

from __future__ import annotations

import math
import time
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

from .threads import Threads

# How often a blocked reader looks at the clock.
_STALL_CHECK_SECONDS = 0.1


class Dispatcher(Threads):
    """The next item is loaded once no backlog is longer than ``buffer_size``."""

    def __init__(self, consumers: int, buffer_size: int, stall_timeout: float = math.inf) -> None:
        super().__init__()
        self._buffer_size, self._stall_timeout = buffer_size, stall_timeout
        self._backlogs: dict[int, deque[Any]] = {consumer: deque() for consumer in range(consumers)}
        self._hungry: set[int] = set()
        self._has_ended = False
        # Only the time since then counts as a stall: while the trainer is busy, full backlogs are normal.
        self.trainer_waiting_since = math.inf
        self.error: BaseException | None = None

    def read(self, deliveries: Iterator[tuple[Any, set[int]]]) -> None:
        """Hand out items until they end or fail, or no consumer is left. This is the reading thread's body."""
        try:
            for item, recipients in deliveries:
                with self.changed:
                    for consumer in recipients & self._backlogs.keys():
                        self._backlogs[consumer].append(item)
                    # Or each item would stay alive until the next has been loaded.
                    del item
                    self.changed.notify_all()
                    self._wait_for_room()
                if self.is_stopping or not self._backlogs:
                    break
        except BaseException as error:
            # Frames in the traceback would keep a loader's workers alive until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            self.error = error
        finally:
            del deliveries
            with self.changed:
                self._has_ended = True
                self.changed.notify_all()

    def wait_for_item(self, consumer: int) -> Any:
        """Return the consumer's next item, or ``None`` when no more will come."""
        with self.changed:
            self._hungry.add(consumer)
            self.changed.wait_for(lambda: self._backlogs[consumer] or self._has_ended or self.is_stopping)
            self._hungry.discard(consumer)
            self.changed.notify_all()
            return self._backlogs[consumer].popleft() if self._backlogs[consumer] and not self.is_stopping else None

    def retire(self, consumer: int) -> None:
        """Stop keeping items for a consumer that has finished or died."""
        with self.changed:
            del self._backlogs[consumer]
            self.changed.notify_all()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        # The loader keeps this object until its next pass.
        for backlog in list(self._backlogs.values()):
            backlog.clear()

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
            self.changed.wait(_STALL_CHECK_SECONDS)
