"""Memory and descriptors over 200 checks in one pytest run."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from ._measure import PIPELINES

SUITE = """
import psutil, pytest

@pytest.mark.parametrize("number", range(1, 201))
def test_loader(repro, number):
    repro.check({target!r}, seed=number, workers="0,1")
    if number in (10, 100, 200):
        host, *ours = family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sizes = [sum(each.memory_full_info().pss for each in group) >> 20 for group in ([host], ours)]
        counts = f"{{sum(each.num_fds() for each in family)}} descriptors, {{len(family)}} processes"
        print(f"\\nafter {{number:3}} checks: pytest {{sizes[0]}} MB, our processes {{sizes[1]}} MB, {{counts}}")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_many.py").write_text(SUITE.format(target=f"{PIPELINES}:correct"))
        command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:randomly"]
        lines = subprocess.check_output(command, cwd=folder, text=True).splitlines()
    print(*(line for line in lines if line.startswith("after ")), lines[-1], sep="\n")


if __name__ == "__main__":
    main()
