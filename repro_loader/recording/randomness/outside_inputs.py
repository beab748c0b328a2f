"""See which outside inputs the pipeline reads: OS entropy, the clock, process ids."""

from __future__ import annotations

import os
import sys
import threading
import time
from datetime import date
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from repro_loader.history.events import EntropyReplaced, OutsideInput
from repro_loader.patching import Patches
from repro_loader.recording.callsite import callers, first_caller, location, origin
from repro_loader.recording.context import emit_once, here
from repro_loader.recording.hooks import Probe
from repro_loader.recording.randomness.generator_kinds import TorchGenerator
from repro_loader.settings.perturbations import WatchInputs

ENTROPY = "OS entropy"
_ADDRESS = "an object's address"
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_FUNCTIONS = {
    os.urandom: ENTROPY,
    os.getpid: "the process id",
    os.getppid: "the process id",
    threading.get_ident: "the thread id",
    id: _ADDRESS,
    **{getattr(time, name + unit): "the clock" for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys((time.localtime, time.gmtime, time.strftime), "the clock"),
}
# These pass on what they read; other modules of Python and torch read it for their own housekeeping.
_RELAYS = ("random", "secrets", "uuid", "numpy.random", "torch.random")
_HOUSEKEEPERS = ("psutil", "filelock")  # The harness uses them, and they keep track of each fork.

is_observed = True
_seeded_by_the_os: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # each generator, with the place


def _note(source: str) -> OutsideInput | None:
    frame = first_caller(*_RELAYS)
    if frame is None or not is_observed or str(frame.f_globals.get("__name__")).startswith(_HOUSEKEEPERS):
        return None
    whose = origin(frame.f_code.co_filename)
    importing = whose == "library" and any("importlib" in outer.f_code.co_filename for outer in callers())
    if whose == "user" or (whose == "library" and not importing and source != _ADDRESS):
        emit_once(read := OutsideInput(source, location(frame), whose == "library"))
        return read
    return None


def note_entropy() -> None:
    if here.scenario.has(WatchInputs):
        _note(ENTROPY)


def note_seed(generator: Any, seed: Any) -> None:
    """Entropy has no effect where a generator is made without a seed, and then given one."""
    if not here.scenario.has(WatchInputs):
        return
    if seed is None and (read := _note(ENTROPY)):
        _seeded_by_the_os[generator] = read.site
    elif site := _seeded_by_the_os.pop(generator, ""):
        emit_once(EntropyReplaced(site))


def _on_call(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call" or origin(frame.f_code.co_filename) == "harness":
        return
    owner = function.__self__
    if function in _FUNCTIONS:
        _note(_FUNCTIONS[function])
    elif isinstance(owner, type) and issubclass(owner, date) and function.__name__ in ("now", "utcnow", "today"):
        _note("the clock")
    elif isinstance(owner, TorchGenerator) and function.__name__ == "seed":
        _note(ENTROPY)


class InputProbe(Probe):
    name = "sources"
    wanted_by = WatchInputs

    def rank_begins(self, patches: Patches) -> None:
        # A profiler sees these calls however the user imported them.
        for set_profiler in (sys.setprofile, threading.setprofile):
            set_profiler(_on_call)
            patches.callback(set_profiler, None)
