"""What a run has written into its view."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from repro_loader.sandbox.model import Sandbox


def changed_files(sandbox: Sandbox) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path as the run saw it. An overlay leaves a special file for one that was removed."""
    for folder, _, names in os.walk(sandbox.changes):
        for name in sorted(names):
            with suppress(OSError):
                yield os.path.join(folder, name).removeprefix(sandbox.changes), os.lstat(os.path.join(folder, name))


def is_written(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size > 0
