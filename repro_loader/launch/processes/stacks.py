"""Collect the stacks of a run's processes, after a hang or a fatal signal."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from repro_loader.launch.driving.failures import without_plumbing
from repro_loader.recording.install import STACK_SIGNAL, STACKS

_DUMP_SECONDS = 0.3


def ask_for(processes: Iterable[psutil.Process], folder: Path) -> dict[str, str]:
    for process in processes:
        if STACK_SIGNAL and (folder / f"{STACKS}{process.pid}").exists():  # only these have a handler
            with suppress(psutil.Error):
                process.send_signal(STACK_SIGNAL)
    time.sleep(_DUMP_SECONDS)
    return dumped(folder)


def dumped(folder: Path) -> dict[str, str]:
    dumps = {}
    for path in sorted(folder.glob(f"{STACKS}*")):
        who, _, text = path.read_text(errors="replace").partition("\n")
        if text:
            dumps[f"{who} (pid {path.name.removeprefix(STACKS)})"] = _own_threads(text)
    return dumps


def _own_threads(dump: str) -> str:
    """Keep the main thread, which comes last, and the others that are in the user's code."""
    dump = re.sub(r".*(, line \?\?\? in .*|<invalid frame>)\n", "", dump)  # Newer Pythons make up such frames.
    threads = [
        without_plumbing(f"{block}\n", innermost_first=True)
        for block in dump.partition("\nExtension")[0].strip().split("\n\n")
    ]
    return "".join(thread for thread in threads if thread is threads[-1] or thread.count("File") > 1).rstrip()
