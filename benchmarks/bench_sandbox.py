"""What a sandbox adds to one run, in each way, and whether that grows with the project or its data."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from repro_loader import record
from repro_loader.history.events import Sandboxed
from repro_loader.launch.host import sandboxes
from repro_loader.sandbox.model import Way

from ._measure import interleave

FILES, SPARSE_BYTES, SAMPLES, ROUNDS = 10**6, 100 * 2**30, 500, 9
PIPELINE = f"""
import os, pathlib
from torch.utils.data import DataLoader

class Files:
    def __init__(self, folder): self.folder = folder
    def __len__(self): return {SAMPLES}
    def __getitem__(self, number): return number, len((self.folder / str(number)).read_bytes())

def build(env):
    folder = pathlib.Path(os.environ["PROJECT"]).absolute()
    if env.rank == 0:
        (folder / "index.json").write_text("[]")
        with open(folder / "tokens.bin", "ab") as tokens:
            tokens.write(b"more")
    return DataLoader(Files(folder), 50, num_workers=env.num_workers)
"""


def prepare(folder: Path, files: int, size: int) -> None:
    folder.mkdir()
    for number in range(files):
        os.mknod(folder / str(number))
    with (folder / "tokens.bin").open("wb") as tokens:
        tokens.truncate(size)


def seconds(way: Way | None, project: str, _: int) -> float:
    os.environ["PROJECT"] = project
    sandboxes.WAYS = (way or Way.OVERLAY, Way.UNENFORCED)
    trace = record("data.py:build", ranks=2, workers=2, epochs=2, in_place=way is None)
    assert [each.way for each in trace.of(Sandboxed)] == ([way.value] if way else []), "this system lacks that way"
    return trace.seconds


def main() -> None:
    projects = {"small": (SAMPLES, 0), "a million files": (FILES, 0), "100 GB, sparse": (SAMPLES, SPARSE_BYTES)}
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        Path("data.py").write_text(PIPELINE)
        for project, sizes in projects.items():
            prepare(Path(project), *sizes)
        ways = (Way.OVERLAY, Way.SUPERVISOR)
        sides = {f"{way.value}, {project}": partial(seconds, way, project) for way in ways for project in projects}
        sides = {"in place, small": partial(seconds, None, "small"), **sides}
        results = {side: median(times) for side, times in interleave(sides, ROUNDS).items()}
        for side, result in results.items():
            print(f"{side:30}{result:6.2f} s {result / results['in place, small']:5.2f} times as long")
        os.chdir(os.sep)


if __name__ == "__main__":
    main()
