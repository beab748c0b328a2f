"""Generator states in shared memory, for pools in which any worker may take any task."""

import pickle
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .._arguments import epoch_number, integer, seconds
from .._epochs.clock import UNTOLD, Clock
from .._ranks import HasRank
from .._shared_bytes import SharedBytes
from .generators import GlobalStates, preserved_globals, seed_globals

_POLL_SECONDS = 0.0005
_HEADER = struct.Struct("=II")
# The three states pickle to about 11 kB.
_ROW_BYTES = 16 * 1024


class SlotGenerators(HasRank):
    """Random streams that belong to slots of work, not to processes.

    Task t continues the stream of slot ``t % num_slots`` where task ``t - num_slots`` left it, waiting for that
    task if need be. So no two tasks start from the same state, and the draws do not depend on who ran what, or on
    the size of the pool. Number an epoch's tasks 0, 1, 2, ... and start them in that order. With at least as many
    slots as tasks in flight, nothing waits. Make one object in each rank.
    """

    def __init__(
        self, num_slots: int, *, seed: int = 0, rank: int | None = None, timeout: float | None = 600.0
    ) -> None:
        self.num_slots = integer("num_slots", num_slots, 1)
        self.seed = integer("seed", seed)
        self.rank = rank
        self.timeout = seconds("timeout", timeout)
        self._clock = Clock("SlotGenerators", self.seed)
        self._table = StateTable(self.num_slots)

    def set_epoch(self, epoch: int) -> None:
        """Start every slot afresh. Call it while no task is running."""
        self._clock.set(epoch_number(epoch))
        self._table.clear()

    @contextmanager
    def use(self, task: int) -> Iterator[None]:
        """Wait for the task's turn, and make its slot's stream the global generators for this block."""
        task = integer("task", task, 0)
        self._clock.require_trainers_thread()
        turn, slot = divmod(task, self.num_slots)
        states = self._wait_for_turn(task, slot, turn)
        with preserved_globals():
            if states is None:
                seed_globals("slot", self.seed, self.rank, (self._clock.own or UNTOLD).number, slot)
            else:
                states.restore()
            try:
                yield
            finally:
                self._table.store(slot, turn + 1, GlobalStates.capture())

    def _wait_for_turn(self, task: int, slot: int, turn: int) -> GlobalStates | None:
        deadline = time.monotonic() + self.timeout
        while True:
            turns_taken, states = self._table.load(slot)
            if turns_taken == turn:
                return states
            if turns_taken > turn:
                raise ValueError(f"task={task} has already run in this epoch; call set_epoch before each pass")
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"task {task} waited timeout={self.timeout:g} s for task {turns_taken * self.num_slots + slot}, "
                    "which shares its slot; that task was skipped, is stuck, or its worker died"
                )
            time.sleep(_POLL_SECONDS)


class StateTable:
    """Each row holds a count and a state. A checksum stands in for a lock, which a killed writer would keep."""

    def __init__(self, rows: int) -> None:
        self._memory = SharedBytes.zeros(rows * _ROW_BYTES)

    def __setstate__(self, state: dict[str, SharedBytes]) -> None:
        # Plain pickling and deepcopy give private bytes, which forked workers would not share.
        self._memory = state["_memory"]
        self._memory.share()

    def clear(self) -> None:
        self._memory.array.fill(0)

    def store(self, row: int, count: int, states: GlobalStates) -> None:
        body = pickle.dumps((count, states))
        record = _HEADER.pack(len(body), zlib.crc32(body)) + body
        self._memory.array[row * _ROW_BYTES :][: len(record)] = np.frombuffer(record, np.uint8)

    def load(self, row: int) -> tuple[int, GlobalStates | None]:
        """Return the row's count and state, or ``(0, None)`` if it is empty or half written."""
        record = self._memory.array[row * _ROW_BYTES :][:_ROW_BYTES].tobytes()
        size, checksum = _HEADER.unpack_from(record)
        body = record[_HEADER.size : _HEADER.size + size]
        if not size or zlib.crc32(body) != checksum:
            return 0, None
        count, states = pickle.loads(body)
        return count, states
