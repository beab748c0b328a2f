"""What the installed but unused plugin adds to a pytest run of one empty test."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from ._measure import against, interleave

ROUNDS = 41
# Processor time, which other work on the machine disturbs far less than it does the clock.
TIMED_RUN = """
import sys, time, pytest
start = time.process_time()
status = pytest.main(["-q", *sys.argv[1:]])
print((time.process_time() - start) * 1e3)
sys.exit(status)
"""


def milliseconds(folder: str, arguments: list[str], _: int) -> float:
    # Other plugins would only add noise, and without bytecode the figure would be the compiler's.
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([sys.executable, "-c", TIMED_RUN, *arguments], cwd=folder, env=variables)
    return float(output.split()[-1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text("def test_empty(): ...\n")
        Path(folder, "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        # Any `-p` makes pytest scan the installed entry points, as a normal start does anyway.
        Path(folder, "empty_plugin.py").touch()
        flags = {"without": ["-p", "empty_plugin"], "with": ["-p", "repro_loader"]}
        times = interleave({name: partial(milliseconds, folder, each) for name, each in flags.items()}, ROUNDS)
    for name, values in times.items():
        print(f"{name:8}{statistics.median(values):.1f} ms")
    added = statistics.median(ours - plain for ours, plain in zip(times["with"], times["without"], strict=True))
    print(f"added   {added:.1f} ms; {against(added, 20, ' ms')}")


if __name__ == "__main__":
    main()
