"""Run in a mount namespace of its own, this fills a small temporary folder and /dev/shm, and prints each outcome."""

import json
import os
import subprocess
from pathlib import Path

from repro_loader import CheckFailed, HarnessError, record


def outcome(place, fault):
    os.environ.update(PLACE=place, FAULT=fault)
    try:
        record(f"{Path(__file__).with_name('faults.py')}:build", workers=1, epochs=1, timeout=3)
    except (CheckFailed, HarnessError) as error:
        return str(error)
    return "completed"


def main():
    folders = {"full temporary folder": os.environ["TMPDIR"], "full shared memory": "/dev/shm"}
    for folder in folders.values():
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
    for fault, folder in folders.items():
        for place in ("import", "build", "fetch", "collate", "exit"):
            first = outcome(place, fault)
            Path(folder, "filler").unlink(missing_ok=True)
            print(json.dumps([fault, place, first, outcome(place, "none"), os.listdir("/dev/shm")]))


if __name__ == "__main__":
    main()
