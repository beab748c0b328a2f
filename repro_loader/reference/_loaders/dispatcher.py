"""One pass over a source: a thread reads ahead and fills a bounded backlog for each worker."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from .._arguments import integer, require_iterable
from .policies import DispatchPolicy
from .shared_item import SharedItem

# How often a blocked reader looks at the clock.
_STALL_CHECK_SECONDS = 0.1


class Dispatcher:
    def __init__(self, policy: DispatchPolicy, num_workers: int, buffer_size: int, stall_timeout: float) -> None:
        self._policy = policy
        self._num_workers = num_workers
        self._buffer_size = buffer_size
        self._stall_timeout = stall_timeout
        self._changed = threading.Condition()
        self._backlogs: dict[int, deque[SharedItem]] = {worker: deque() for worker in range(num_workers)}
        self._hungry: set[int] = set()
        self._trainer_waiting_since: float | None = None
        self._source_ended = False
        self.error: BaseException | None = None

    def read(self, open_source: Callable[[], Iterator[Any]]) -> None:
        """Run the source until it ends, fails or has no worker left. This is the reading thread's body."""
        items = None
        try:
            items = open_source()
            position = 0
            # Not enumerate(), which would keep each chunk alive until the next has been loaded.
            for item in items:
                recipients = self._recipients(position, item)
                shared = SharedItem(item) if recipients else None
                del item
                if shared is not None:
                    self._wait_to_deliver(shared, recipients)
                del shared
                if not self._backlogs:
                    break
                position += 1  # noqa: SIM113
        except BaseException as error:
            self.error = error
        finally:
            with self._changed:
                self._source_ended = True
                self._changed.notify_all()
            if isinstance(items, Generator):
                items.close()

    def wait_for_item(self, worker: int) -> SharedItem | None:
        """Return the worker's next item, or ``None`` when no more will come."""
        with self._changed:
            self._hungry.add(worker)
            self._changed.wait_for(lambda: worker not in self._backlogs or self._backlogs[worker] or self._source_ended)
            self._hungry.discard(worker)
            self._changed.notify_all()
            backlog = self._backlogs.get(worker)
            return backlog.popleft() if backlog else None

    def retire(self, worker: int) -> None:
        """Stop keeping items for a worker that has finished or died."""
        with self._changed:
            self._backlogs.pop(worker, None)
            self._changed.notify_all()

    def close(self) -> None:
        for worker in range(self._num_workers):
            self.retire(worker)

    @contextmanager
    def trainer_waiting(self) -> Iterator[None]:
        """Only this time counts as a stall: while the trainer is busy, full backlogs are normal."""
        self._trainer_waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._trainer_waiting_since = None

    def _recipients(self, position: int, item: Any) -> set[int]:
        workers = self._policy(position, item, self._num_workers)
        require_iterable("policy(...)", workers)
        return {integer("policy's worker", worker, 0, self._num_workers - 1) for worker in workers}

    def _wait_to_deliver(self, shared: SharedItem, recipients: set[int]) -> None:
        blocked_since = time.monotonic()
        with self._changed:
            while full := [w for w in recipients if len(self._backlogs.get(w, ())) >= self._buffer_size]:
                waiting_since, starved = self._trainer_waiting_since, self._hungry.difference(full)
                if waiting_since is not None and starved:
                    stalled = time.monotonic() - max(waiting_since, blocked_since)
                    if stalled > self._stall_timeout:
                        raise TimeoutError(
                            f"workers {sorted(full)} took no item for stall_timeout={self._stall_timeout:g} s while "
                            f"workers {sorted(starved)} waited for more. Either they are stuck, or the workers use "
                            f"items at such different rates that buffer_size={self._buffer_size} is too small"
                        )
                self._changed.wait(_STALL_CHECK_SECONDS)
            for worker in recipients & self._backlogs.keys():
                self._backlogs[worker].append(shared)
            self._changed.notify_all()
