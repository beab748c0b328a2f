"""Scripts in the shapes that training scripts have, and a way to check them."""

import json
import textwrap
from pathlib import Path

from repro_loader.cli import main
from repro_loader.settings.perturbations import KINDS

HEAD = """\
import os, sys, torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

POINTS, HELD_OUT = torch.arange(48.0)[:, None], torch.arange(100.0, 124.0)[:, None]

def start():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), device_ids=[torch.cuda.current_device()])
"""

NOT_PLAIN = {kind.key for kind in KINDS if kind.is_experiment} | {"scout"}


class Outcome:
    def __init__(self, status, report, source):
        self.status, self.report, self._lines = status, report, source.splitlines()
        self.found = {finding["name"]: finding for finding in report["findings"]}
        self.passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
        self.reasons = {check["name"]: check["reason"] for check in report["checks"]}
        self.notes = "\n".join(report["notes"])
        self.plain_runs = [run for run in report["runs"] if not run.keys() & NOT_PLAIN]

    def only(self, name):
        assert (self.status, list(self.found)) == (1, [name]), self.report["findings"]
        return self.found[name]

    def is_clean(self, *proven):
        assert (self.status, self.report["findings"]) == (0, [])
        assert set(proven) <= self.passed, self.reasons
        return True

    def line_of(self, finding):
        return self._lines[int(finding["location"].rpartition(":")[2]) - 1]


def check_script(body, *options, arguments=(), head=HEAD, workers="0"):
    """Write `train.py` into the working directory, and the report beside that directory."""
    source, out = head + textwrap.dedent(body), Path("../report.json")
    Path("train.py").write_text(source)
    given = ["--profile=quick", "--delays=off", f"--workers={workers}", f"--json={out}", *options]
    status = main(["run", *given, "train.py", *arguments])
    return Outcome(status, json.loads(out.read_text()), source)
