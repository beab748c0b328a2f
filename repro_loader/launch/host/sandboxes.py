"""The host's side of the sandboxes: what each run gets, and what a write that one could not take means."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from repro_loader.history.events import Batch, Event, Failure, Hang, Sandboxed, SharedMemoryFull, WriteRefused
from repro_loader.sandbox import overlay
from repro_loader.sandbox.model import NO_VIEW, Sandbox, Way
from repro_loader.sandbox.real_folders import real_folders

WAYS = tuple(Way)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Sandboxes(ExitStack):
    def __init__(self, project: str) -> None:
        super().__init__()
        self._project, self._ways = project, WAYS
        self._real = self.enter_context(real_folders(project))

    def for_run(self, folders: Sequence[Path]) -> Sandbox:
        """`folders` take the events of the run's parts. Each lies in the scratch folder of its server."""
        real = (*self._real, *(str(folder.parent) for folder in folders))
        return Sandbox(str(folders[0] / "files"), self._project, real, self._ways)

    def give_up_the_overlay_after(self, events: Sequence[Event], output: str) -> bool:
        """Return True if the run must be made again. A supervisor is slower, but shows if the overlay was at fault."""
        if _way(events) is not Way.OVERLAY:
            return False
        has_refused = any(isinstance(event, WriteRefused) for event in events)
        if is_in_doubt := has_refused or _failure_with((*overlay.ERRORS, *_NO_ROOM), events, output) is not None:
            self._ways = tuple(way for way in WAYS if way is not Way.OVERLAY)
        return is_in_doubt


def leave_out_results(events: Sequence[Event]) -> None:
    """What a script writes once it has data are its results, which no cache is to be taken for."""
    first_batch = min((event.time for event in events if isinstance(event, Batch)), default=0)
    for run in (event for event in events if isinstance(event, Sandboxed)):
        run.written = {path: time for path, time in run.written.items() if time < first_batch}


def with_refusals_for_failures(events: list[Event], output: str) -> list[Event]:
    """How a run ends after its sandbox has failed one of its writes says nothing about the pipeline."""
    has_failed = any(isinstance(event, (Failure, Hang)) for event in events)
    refusals = [each for each in events if isinstance(each, WriteRefused) and (has_failed or not each.may_only_read)]
    refusals.sort(key=lambda refusal: refusal.may_only_read)
    others = [event for event in events if not isinstance(event, (Failure, Hang, WriteRefused))]
    if not (refusal := next(iter(refusals), None) or _refusal_in_a_failure(events, output)):
        return [event for event in events if not isinstance(event, WriteRefused)]
    refusal.time = max(event.time for event in events)
    return [*others, refusal, Failure("build", refusal.explanation, site=refusal.site, kind="skip", time=refusal.time)]


def _refusal_in_a_failure(events: Sequence[Event], output: str) -> WriteRefused | None:
    """The kernel tells only the writer, so compiled code and other programs are heard through their errors."""
    if (way := _way(events)) is None:
        return None
    if way is Way.LANDLOCK and (found := _failure_with((errno.EACCES,), events, output)):
        return WriteRefused("", found[1], NO_VIEW, found[0].site)
    has_shared_memory = not any(isinstance(event, SharedMemoryFull) for event in events)
    if has_shared_memory and (found := _failure_with(_NO_ROOM, events, output)):
        reason = "the temporary folder, which takes each run's writes, is full; TMPDIR chooses another"
        return WriteRefused("", found[1], reason, found[0].site)
    return None


def _way(events: Iterable[Event]) -> Way | None:
    return next((Way(event.way) for event in events if isinstance(event, Sandboxed)), None)


def _failure_with(errors: Iterable[int], events: Iterable[Event], output: str) -> tuple[Failure, str] | None:
    """Return a failure, and the line of its message or of the run's output that has one of these errors."""
    texts = tuple(map(os.strerror, errors))
    for failure in (event for event in events if isinstance(event, Failure) and event.kind != "misuse"):
        for line in (failure.error, *failure.traceback.splitlines()[::-1], *output.splitlines()[::-1]):
            if any(text in line for text in texts):
                return failure, line.strip()[:300]
    return None
