"""Running a cell on real ranks, which are forked so that a framework is imported only once."""

from __future__ import annotations

import datetime
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from repro_loader import reference as ref

from . import model
from .cells import Cell
from .loops import LOOPS, Run, Saved, Step

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
# Reached only by a cell that hangs.
_PATIENCE = 60


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def judge(cell: Cell) -> Outcome:
    for module in LOOPS[cell.loop][1]:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as name:
        folder, runs, error = Path(name), [], ""
        for number, ranks in enumerate(cell.ranks):
            steps, error = _on_ranks(Run(cell, folder, is_resumed=number > 0), ranks)
            runs.append(steps)
            if error:
                break
        if error and not (_is_a_refusal(error) and model.may_be_refused(cell)):
            return Outcome(WRONG, error)
        if faults := list(model.faults(cell, runs, folder, was_refused=bool(error))):
            return Outcome(WRONG, "; ".join(faults))
    return Outcome(REFUSED, error.strip().splitlines()[-1].partition(": ")[2]) if error else Outcome(RIGHT)


def _is_a_refusal(error: str) -> bool:
    """A refusal is a raise statement of the reference package, in a rank or in a worker."""
    innermost = error.rpartition('  File "')[2]
    return innermost.startswith(str(Path(ref.__file__).parent)) and "\n    raise " in innermost


def _on_ranks(run: Run, ranks: int) -> tuple[list[list[Step]], str]:
    """Return each rank's steps, and the first error. The other ranks may be waiting for the one that raised."""
    context, processes, pipes = multiprocessing.get_context("fork"), [], []
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_run_rank, args=(run, rank, ranks, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    steps: list[list[Step]] = []
    error = ""
    try:
        while pipes and not error:
            if not (ready := wait(pipes, _PATIENCE)):
                return steps, "a rank hangs"
            of_rank, error = ready[0].recv()  # type: ignore[union-attr]
            steps.append(of_rank)
            pipes.remove(ready[0])  # type: ignore[arg-type]
        return steps, error
    finally:
        for process in processes:
            _end_with_its_workers(process)


def _end_with_its_workers(process: Any) -> None:
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()
    process.join()


def _run_rank(run: Run, rank: int, ranks: int, pipe: Connection) -> None:
    os.setpgrp()
    # A collection would copy every page of the imported frameworks.
    gc.freeze()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    _join_group(run, rank, ranks)
    # Equally seeded ranks are the hard case for augmentation.
    torch.manual_seed(0)
    try:
        LOOPS[run.cell.loop][0](run)
    except Saved:
        pipe.send((run.steps, ""))
    except Exception as error:
        # After an error in its first iter(loader), Lightning raises another one as it tears down.
        is_masked = "call `iter(combined_loader)` first" in str(error) and error.__context__ is not None
        pipe.send((run.steps, "".join(traceback.format_exception(error.__context__ if is_masked else error))))
    else:
        pipe.send((run.steps, ""))
    # A rank that left now would break a collective that the others are still in.
    pipe.poll(2 * _PATIENCE)


def _join_group(run: Run, rank: int, ranks: int) -> None:
    os.environ.update(ACCELERATE_USE_CPU="true", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if ranks > 1:
        # The group is made below, so nothing listens on this port.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="grid")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    store = (run.folder / f"store-{run.is_resumed}").as_uri()
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timeout)
