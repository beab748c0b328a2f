"""The argument that a factory or a loop receives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol
from urllib.parse import quote

from repro_loader.settings.lock import RunLock
from repro_loader.settings.perturbations import Position
from repro_loader.settings.section import Section, section

if TYPE_CHECKING:
    import torch


class Skip(BaseException):
    """Raised by `env.skip`. It is no `Exception`, so that the pipeline's own handlers let it through."""


class Schedule(Protocol):
    def epochs(self) -> Iterator[int]: ...
    def resume_at(self) -> Position | None: ...


@dataclass
class Env:
    """What one rank knows about the run. It can be pickled, so a dataset may keep it."""

    rank: int
    world_size: int
    num_workers: int
    start_method: str
    seed: int
    device: torch.device
    data_rank: int  # with `replicas`, the number of this rank's group
    data_world_size: int
    shared: Any  # what `setup` returned
    _folder: Path = field(repr=False)
    _schedule: Schedule | None = field(default=None, repr=False)
    persistent_workers: bool = False  # drawn by `fuzz`, for a factory that wants to pass them on
    prefetch_factor: int | None = None
    _locks: dict[str, RunLock] = field(default_factory=dict, repr=False)
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_schedule": None}

    def epochs(self) -> Iterator[int]:
        """Yield the epochs that a loop must run. Batches count toward the epoch yielded last."""
        if self._schedule is None:
            raise RuntimeError("env.epochs() works in the rank only, not in a worker")
        return self._schedule.epochs()

    @property
    def resume_at(self) -> Position | None:
        """The `(epoch, batch)` from which a loop must go on, or None. A loop that reads it is checked for resuming."""
        return self._schedule.resume_at() if self._schedule else None

    def skip(self, reason: str) -> NoReturn:
        """Declare that this scenario does not apply to the pipeline."""
        raise Skip(reason)

    def lock(self, name: str) -> RunLock:
        """Return the lock of this name, which all ranks and workers share."""
        return self._locks.setdefault(name, RunLock(self._folder / f"env.lock({quote(str(name), safe='')})"))

    def section(self, name: str) -> Section:
        """Return a context manager that marks exclusive code. It takes no lock."""
        return section(name)
