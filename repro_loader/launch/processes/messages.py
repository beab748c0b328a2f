"""What the host and its launcher say to each other. Both ends are ours, so these travel as pickles."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from repro_loader.history.events import Event, Library
    from repro_loader.launch.targets.job import Job
    from repro_loader.sandbox.model import Sandbox
    from repro_loader.settings.scenario import Scenario


@dataclass
class Prepare:
    """Take on this job and import these libraries. The answer is `Ready`, or `Lost` if that was unsafe."""

    job: Job
    libraries: list[Library]
    sandbox: Sandbox | None  # for a rehearsal of the imports that may be the user's own


@dataclass
class Ready:
    reusable: bool  # nothing that it has imported came from the user's files or settings


@dataclass
class Start:
    """The answer is `Ended`."""

    number: int
    scenario: Scenario
    groups: dict[int, tuple[int, ...]]  # the data-parallel group of each rank, for each rank count in the run
    # In a job's first run, the ranks report what they import. They stop at a slow library, unless it is named here.
    unsafe_libraries: frozenset[str] | None = None
    part: Part | None = None
    sandbox: Sandbox | None = None  # The launcher settles its way.


@dataclass
class Part:
    """The share of one server in a run whose ranks have two hash seeds. The parts take the ranks in turn."""

    number: int
    folders: tuple[Path, ...]  # of every part; the ranks meet in the first
    port: int


@dataclass
class Abort:
    """End one run at once, since another part of it has failed. The answer is its `Ended`, unless that was sent."""

    number: int


@dataclass
class Ended:
    number: int
    seconds: float
    output: str
    stacks: dict[str, str]
    events: list[Event] = field(default_factory=list)  # what the run could not record itself, such as its hang
    obstacle: str = ""  # why the run's record cannot be judged


class Cancel:
    """End the runs in progress. The answer is `Cancelled`."""


class Cancelled:
    pass


class Retire:
    """Make way for a fresh launcher. There is no answer."""


@dataclass
class Lost:
    """The launcher is gone, and a fresh one has taken its place."""

    reason: str


@dataclass
class Broken:
    reason: str
