"""The `standard` matrix on a small pipeline, against the same scenarios launched the plain way."""

from __future__ import annotations

import statistics
import subprocess
import sys

from repro_loader import check

from ._measure import PIPELINES, against, interleave, timed
from ._plain import launch

TARGET = f"{PIPELINES}:correct"
ROUNDS = 5


def main() -> None:
    runs = check(TARGET).to_json()["runs"]
    command = [sys.executable, "-m", "repro_loader", "check", TARGET]
    sides = {
        "standard, from the command line": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
        "standard, with a warm server": lambda: check(TARGET),
        "quick, with a warm server": lambda: check(TARGET, profile="quick"),
    }
    # A round of the plain way takes over a minute, so each round has a fifth of its runs.
    measures = {name: lambda _, work=work: timed(work) for name, work in sides.items()}
    measures["plain"] = lambda number: sum(
        timed(lambda run=run: launch("correct", run)) for run in runs[number::ROUNDS]
    )
    times = interleave(measures, ROUNDS)
    plain = sum(times.pop("plain"))
    print(f"{len(runs)} runs, launched the plain way   {plain:5.1f} s")
    for (name, values), limit in zip(times.items(), (12, 12, 2.5), strict=True):
        seconds = statistics.median(values)
        faster = f", {plain / seconds:.1f}x faster (target at least 7x)" * name.startswith("standard")
        print(f"{name:34}{seconds:5.1f} s{faster}; {against(seconds, limit, ' s')}")


if __name__ == "__main__":
    main()
