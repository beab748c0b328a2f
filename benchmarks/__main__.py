"""Run every benchmark, or those named: ``python -m benchmarks [samplers ...]``."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

FOLDER = Path(__file__).resolve().parent


def main() -> int:
    available = sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run the benchmarks.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(available)}; all by default")
    names = parser.parse_args().names or available
    if unknown := sorted(set(names) - set(available)):
        parser.error(f"no benchmark named {', '.join(unknown)}; choose from {', '.join(available)}")
    print(
        f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {version('torch')}, NumPy {version('numpy')}"
    )
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        # An interpreter each, so that no benchmark inherits another's heap or threads.
        if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], cwd=FOLDER.parent).returncode:
            failed.append(name)
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
