"""Record a refusal from outside the run's probes."""

from __future__ import annotations

import os
import time
from pathlib import Path

from repro_loader.history.events import WriteRefused
from repro_loader.history.storage import encode, event_file
from repro_loader.sandbox.model import Sandbox


def record_refusal(sandbox: Sandbox, refusal: WriteRefused) -> None:
    refusal.time = time.monotonic_ns()
    with event_file(Path(sandbox.folder).parent, os.getpid()).open("ab") as file:
        file.write(encode(refusal))
