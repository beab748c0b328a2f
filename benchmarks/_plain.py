"""Run a scenario the plain way: a fresh interpreter for each rank, a gloo group, and no probes."""

from __future__ import annotations

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

_ROOT = Path(__file__).parents[1]
_VARIABLES = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}  # one thread, as torchrun sets it


def launch(function: str, run: dict) -> None:
    """`function` is one of `_pipelines`, and `run` an entry of a report's `runs`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, function, json.dumps(run), folder]
        ranks = [subprocess.Popen([*command, str(rank)], cwd=_ROOT, env=_VARIABLES) for rank in range(run["ranks"])]
        if {rank.wait() for rank in ranks} != {0}:
            raise RuntimeError(f"a rank failed in {run}")


def _be_rank(function: str, run: dict, folder: str, rank: int) -> None:
    import warnings

    import torch.distributed as dist

    from . import _pipelines

    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method(run["start"])
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=run["ranks"])
    env = SimpleNamespace(rank=rank, world_size=run["ranks"], num_workers=run["workers"], seed=run["seed"])
    loader = getattr(_pipelines, function)(env)
    for epoch in range(run["epochs"]):
        loader.sampler.set_epoch(epoch)
        list(loader)
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_rank(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
