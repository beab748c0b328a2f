"""See a script save and load what may be its checkpoints."""

from __future__ import annotations

import os
import re
import sys
from contextlib import ExitStack
from typing import Any

from repro_loader.history.events import Loaded, Saved
from repro_loader.patching import Patches
from repro_loader.recording.context import emit, here
from repro_loader.recording.files.writes import SAVE, announce_saves
from repro_loader.recording.hooks import Probe
from repro_loader.settings.perturbations import WatchCheckpoints

_CHECKPOINT = re.compile(r"ckpt|checkpoint|snapshot|state|resume|\.(pth?|pkl|pickle|safetensors|distcp)$", re.I)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in ("open", SAVE) or not isinstance(args[0], (str, bytes, os.PathLike)):
        return
    path = os.fsdecode(args[0])
    if event == SAVE or (args[2] & os.O_TRUNC and _CHECKPOINT.search(os.path.basename(path))):
        emit(Saved(os.path.realpath(path)))
    elif not args[2] & (os.O_WRONLY | os.O_RDWR) and not path.endswith((".py", ".pyc")):
        _note_load(path)


def _note_load(path: Any) -> None:
    if not here.iterating:
        emit(Loaded(os.path.realpath(path)))


def _open_tensors(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    _note_load(filename)
    return original(filename, *args, **kwargs)


class CheckpointProbe(Probe):
    name = "checkpoints"
    wanted_by = WatchCheckpoints

    def switch_on(self, lasting: ExitStack) -> None:
        announce_saves(lasting)
        patches = lasting.enter_context(Patches())
        patches.after_import("safetensors.torch", lambda module: patches.wrap(module, "safe_open", _open_tensors))
        sys.addaudithook(_audit)  # It cannot be removed, but the process ends with its run.
