"""Which epoch a piece is in, when the program, a sampler and a framework may each have a say.

The program *sets* an epoch by calling the piece's ``set_epoch``, and from then on only such calls move it. Until
then, the piece *follows* the sampler that was built over it, or the framework that is reading it.
"""

from __future__ import annotations

import enum
import multiprocessing
import os
import warnings
from typing import Any

from . import _frameworks
from ._arguments import epoch_number
from ._forking import prepared_before_each_fork
from ._shared_bytes import SharedBytes

_NUMBER, _ORIGIN, _REPEATED = range(3)
_CELL_BYTES = 3 * 8
# A loop may tell the sampler before it tells the dataset, so being one epoch behind is normal.
_EPOCHS_BEHIND_TO_WARN = 2


class Origin(enum.IntEnum):
    UNKNOWN = 0
    FOLLOWED = 1
    SET = 2


class Epoch:
    """An epoch number in one process. ``drawer`` names the piece for warnings, if its draws depend on the epoch."""

    def __init__(self, drawer: str | None = None) -> None:
        self._drawer = drawer
        self._cell: Any = [0, Origin.UNKNOWN, False]
        self._pinned = False
        self._framework_epoch: int | None = None
        self._latest_followed = -1
        self._epochs_behind = 0
        self._read_without_an_epoch_by: int | None = None
        self._warned = False

    def get(self) -> int:
        return int(self._cell[_NUMBER])

    @property
    def origin(self) -> Origin:
        return Origin(self._cell[_ORIGIN])

    @property
    def is_known(self) -> bool:
        """This is asked for every sample, where building an ``Origin`` would show."""
        return bool(self._cell[_ORIGIN])

    @property
    def awaits_a_repeat(self) -> bool:
        return not (self._warned or self._cell[_ORIGIN])

    def set(self, epoch: int) -> None:
        self._write(epoch_number(epoch), Origin.SET)
        # On several processes accelerate makes this call in a resumed epoch, and never again.
        self._pinned = _frameworks.prepared_loader() is None
        self._epochs_behind = 0

    def follow(self, epoch: int, framework_epoch: int | None) -> None:
        """Take ``epoch`` unless the program has set one. It then holds until the framework's own epoch changes."""
        if framework_epoch == 0 == epoch and self._framework_epoch is None:
            self._warn_if_resumed_as_epoch_0()
        self._framework_epoch = framework_epoch
        is_new, self._latest_followed = epoch > self._latest_followed, max(epoch, self._latest_followed)
        if not self._pinned:
            if epoch != self.get() or self.origin is Origin.UNKNOWN:
                self._write(epoch, Origin.FOLLOWED)
        elif is_new and not _frameworks.is_evaluating():
            self._epochs_behind += 1
            if self._epochs_behind >= _EPOCHS_BEHIND_TO_WARN:
                self._warn(
                    f"stays in epoch {self.get()}, as its own set_epoch was told, while the loop has reached epoch "
                    f"{epoch}, so it repeats its random draws. Call its set_epoch before every epoch, or never"
                )

    def follow_framework(self, epoch: int | None) -> None:
        if epoch is not None and epoch != self._framework_epoch:
            self.follow(epoch, epoch)

    def _warn_if_resumed_as_epoch_0(self) -> None:
        if self._drawer is not None and not self._pinned and _frameworks.accelerate_forgot_the_epoch():
            self._warn(
                "is in epoch 0 although training has resumed later, so it repeats the draws of earlier epochs. "
                "accelerate does not save the epoch: call set_epoch on the prepared loader before every epoch"
            )

    def note_pass(self) -> None:
        if self.origin is not Origin.UNKNOWN:
            return
        # A rank and its worker each note the same pass, so only one process's second pass is a repeat.
        if self._read_without_an_epoch_by == os.getpid():
            self.note_repeat()
        self._read_without_an_epoch_by = os.getpid()

    def note_repeat(self) -> None:
        self._cell[_REPEATED] = True
        self.warn_of_repeats()

    def warn_of_repeats(self) -> None:
        """Warn here if any process that shares this epoch has repeated its draws for want of one."""
        if self._cell[_REPEATED] and self.origin is Origin.UNKNOWN:
            self._warn(
                "is being read again, but nothing has told it the epoch, so it repeats its random draws. Call its "
                "set_epoch before every epoch, or set_epoch(0) once if the draws are meant to stay"
            )

    def _warn(self, complaint: str) -> None:
        if self._drawer is not None and not self._warned:
            self._warned = True
            warnings.warn(f"{self._drawer} {complaint}", stacklevel=2)

    def _write(self, epoch: int, origin: Origin) -> None:
        self._cell[_NUMBER], self._cell[_ORIGIN] = epoch, origin


class SharedEpoch(Epoch):
    """An epoch that a rank moves and its workers read, persistent ones too.

    Ranks that got the object from one parent move through epochs at their own pace, so each takes a cell of its
    own before it writes or starts workers.
    """

    def __init__(self, drawer: str | None = None) -> None:
        super().__init__(drawer)
        self._use(SharedBytes.zeros(_CELL_BYTES), owner=os.getpid())

    def _write(self, epoch: int, origin: Origin) -> None:
        self._take_ownership()
        super()._write(epoch, origin)

    def _use(self, memory: SharedBytes, owner: int | None) -> None:
        self._memory, self._owner = memory, owner
        self._cell = memory.array.data.cast("q")
        _instances.add(self)

    def _take_ownership(self) -> None:
        if self._owner != os.getpid():
            self._use(self._memory.shared_copy(), owner=os.getpid())

    def _before_starting_a_child(self) -> None:
        # Workers are daemons, and must keep following their rank.
        if not multiprocessing.current_process().daemon:
            self._take_ownership()

    def __getstate__(self) -> dict[str, Any]:
        self._before_starting_a_child()
        return {**vars(self), "_cell": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self._memory, owner=None)


_instances = prepared_before_each_fork(SharedEpoch._before_starting_a_child)
