"""Describe an exception from the user's code as an event."""

from __future__ import annotations

import dis
import re
import traceback

from repro_loader.errors import UsageError
from repro_loader.probes.callsite import origin
from repro_loader.probes.context import here
from repro_loader.probes.simulation import CANNOT_PIN
from repro_loader.scenario.env import Skip
from repro_loader.trace.events import Failure, FailureKind

_FRAME = re.compile(r'^ *File "(?P<file>[^"]+)", line (?P<line>\d+).*\n(?: {4}.*\n)*', re.MULTILINE)
_WORKER_ONLY = re.compile("persistent_workers|prefetch_factor|multiprocessing_context|requires timeout == 0")
_NO_CUDA = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|_cuda_|dummy base class|accelerator device|pin_memory"
    "|Expected a cuda device"
    r"|(?:CUDA|GPU|NCCL)\b.*(?:not |un)(?:available|built|linked)|not linked with support for cuda"
    r"|(?:needs?|requires?|no) (?:a )?(?:CUDA|GPU)",
    re.IGNORECASE,
)


def without_plumbing(text: str, *, innermost_first: bool = False) -> str:
    """Drop from a traceback the frames of the harness, and those of Python and torch that only lead to others."""
    frames = list(_FRAME.finditer(text))
    theirs = [frame for frame in frames if origin(frame["file"]) != "harness" and frame["file"] != "<string>"]
    kept = [frame for frame in theirs if origin(frame["file"]) in ("user", "library")]
    kept += theirs[:1] if innermost_first else theirs[-1:]
    starts = {frame.start() for frame in kept}
    return _FRAME.sub(lambda frame: frame[0] if frame.start() in starts else "", text)


def failure_of(error: BaseException, phase: str) -> Failure:
    text = "".join(traceback.format_exception(error))
    # An error from a worker arrives wrapped, with the original traceback as its message.
    if wrapped := "\nOriginal Traceback" in text:
        text = "Traceback" + text.rpartition("\nOriginal Traceback")[2]
        summary = text[list(_FRAME.finditer(text))[-1].end() :].strip()
    else:
        summary = traceback.format_exception_only(error)[-1].strip()
    own = [frame for frame in _FRAME.finditer(text) if origin(frame["file"]) == "user" and frame["file"][0] != "<"]
    site = f"{own[-1]['file']}:{own[-1]['line']}" if own else ""
    kind = _kind(error, phase, summary)
    summary = summary.partition("\n")[0]
    if kind in ("skip", "misuse"):  # the message alone, without the name of our exception
        summary = summary.partition(": ")[2] if wrapped else str(error)
    return Failure(phase, summary[:1000], without_plumbing(text).rstrip()[-8000:], site, kind)


def _kind(error: BaseException, phase: str, summary: str) -> FailureKind:
    if isinstance(error, Skip) or type(error).__name__ == "UnsatisfiedAssumption":  # from `hypothesis.assume`
        return "skip"
    if isinstance(error, UsageError):
        return "misuse"
    if CANNOT_PIN in summary:
        return "against-cuda"
    last, modules = error.__traceback__, []
    while last:
        modules.append(last.tb_frame.f_globals.get("__name__", ""))
        if last.tb_next is None:
            break
        last = last.tb_next
    if any(module.startswith("multiprocessing.popen_") for module in modules) and here.scenario.start != "fork":
        return "pickling"
    if modules[-1] == "torch.utils.data.dataloader" and not here.scenario.workers and _WORKER_ONLY.search(summary):
        return "needs-workers"
    line = traceback.extract_tb(last)[-1].line or ""
    if not here.devices and (_NO_CUDA.search(summary) or ("assert" in line and "cuda" in line)):
        return "needs-cuda"
    explicit = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    # torch refuses a combination of options, not a count of ranks or workers, so every such launch fails.
    if isinstance(error, ValueError) and last is not None and origin(last.tb_frame.f_code.co_filename) == "torch":
        return ""
    refused = explicit and isinstance(error, (AssertionError, ValueError)) and phase in ("build", "restore")
    return "refusal" if refused and not here.scenario.fuzzing else ""
