"""Describe an exception from the user's code as an event."""

from __future__ import annotations

import dis
import linecache
import re
import traceback
from types import ModuleType, SimpleNamespace, TracebackType

from repro_loader.errors import UsageError
from repro_loader.history.events import Failure, FailureKind
from repro_loader.recording.callsite import origin, origin_of
from repro_loader.recording.context import here
from repro_loader.recording.devices.tensors import CannotPin
from repro_loader.recording.models import hollow
from repro_loader.settings.env import Skip

_FRAME = re.compile(r'^ *File "(?P<file>[^"]+)", line (?P<line>\d+).*\n(?: {4}.*\n)*', re.MULTILINE)
_WORKER_ONLY = re.compile("persistent_workers|prefetch_factor|multiprocessing_context|requires timeout == 0")
_FETCHING = ("torch.utils.data._utils.fetch", "torch.utils.data.dataloader")


def without_plumbing(text: str, *, innermost_first: bool = False) -> str:
    """Drop from a traceback the frames of the harness, and those of Python and torch that only lead to others."""
    frames = list(_FRAME.finditer(text))
    theirs = [frame for frame in frames if origin(frame["file"]) != "harness" and frame["file"] != "<string>"]
    kept = [frame for frame in theirs if origin(frame["file"]) in ("user", "library")]
    kept += theirs[:1] if innermost_first else theirs[-1:]
    starts = {frame.start() for frame in kept}
    return _FRAME.sub(lambda frame: frame[0] if frame.start() in starts else "", text)


def failure_of(error: BaseException, phase: str, *, of_a_script: bool = False) -> Failure:
    text = "".join(traceback.format_exception(error))
    # An error from a worker arrives wrapped, with the original traceback as its message.
    if wrapped := "\nOriginal Traceback" in text:
        text = "Traceback" + text.rpartition("\nOriginal Traceback")[2]
        summary = text[list(_FRAME.finditer(text))[-1].end() :].strip()
    else:
        summary = traceback.format_exception_only(error)[-1].strip()
    own = [frame for frame in _FRAME.finditer(text) if origin(frame["file"]) == "user" and frame["file"][0] != "<"]
    site = f"{own[-1]['file']}:{own[-1]['line']}" if own else ""
    outside = [frame for frame in _FRAME.finditer(text) if origin(frame["file"]) in ("user", "library")]
    kind = _kind(error, phase, summary, of_a_script=of_a_script)
    summary = summary.partition("\n")[0]
    if kind in ("skip", "misuse"):  # the message alone, without the name of our exception
        summary = summary.partition(": ")[2] if wrapped else str(error)
    call = linecache.getline(own[-1]["file"], int(own[-1]["line"])).strip() if own else ""
    return Failure(
        phase,
        summary[:1000],
        without_plumbing(text).rstrip()[-8000:],
        site,
        kind,
        exception=type(error).__name__,
        call=call,
        raised_at=f"{outside[-1]['file']}:{outside[-1]['line']}" if outside else "",
        is_apart_from_devices=_is_apart_from_devices(error),
    )


def _frames(error: BaseException) -> list[TracebackType]:
    """Return the steps of its traceback, the outermost first."""
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def _module(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__", ""))


def _is_a_raise(step: TracebackType) -> bool:
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def _is_apart_from_devices(error: BaseException) -> bool:
    """A `raise` may answer what a device said, and compiled code or an import may need a real one.

    A number that was made up for a hollow model may be no valid divisor, index or argument.
    """
    steps = _frames(error)
    if any(_module(step) in _FETCHING for step in steps):
        return True
    if origin(steps[-1].tb_frame.f_code.co_filename) != "user" or _is_a_raise(steps[-1]):
        return False
    if hollow.numbers.were_read and isinstance(error, (ArithmeticError, LookupError, ValueError)):
        return False
    if isinstance(error, AttributeError):
        return origin_of(type(error.obj)) != "harness" and not isinstance(error.obj, (ModuleType, SimpleNamespace))
    return not isinstance(error, (RuntimeError, ImportError))


def _kind(error: BaseException, phase: str, summary: str, *, of_a_script: bool) -> FailureKind:
    if isinstance(error, Skip) or type(error).__name__ == "UnsatisfiedAssumption":  # from `hypothesis.assume`
        return "skip"
    if isinstance(error, UsageError):
        return "misuse"
    if isinstance(error, CannotPin):
        return "against-cuda"
    *_, last = steps = _frames(error)
    if any(_module(step).startswith("multiprocessing.popen_") for step in steps) and here.scenario.start != "fork":
        return "pickling"
    if _module(last) == "torch.utils.data.dataloader" and not here.scenario.workers and _WORKER_ONLY.search(summary):
        return "needs-workers"
    # torch refuses a combination of options, not a count of ranks or workers, so every such launch fails.
    if isinstance(error, ValueError) and origin(last.tb_frame.f_code.co_filename) == "torch":
        return ""
    # A script turns down a count of GPUs with any error of its own, or by exiting.
    is_own = of_a_script and origin(last.tb_frame.f_code.co_filename) == "user"
    is_deliberate = _is_a_raise(last) and (is_own or isinstance(error, (AssertionError, ValueError)))
    refused = (is_deliberate or (of_a_script and isinstance(error, SystemExit))) and phase in ("build", "restore")
    return "refusal" if refused and not here.scenario.fuzzing else ""
