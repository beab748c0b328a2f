"""Follow a script into the ranks that it starts by itself, with `mp.spawn` or with `Process`.

They are forked, since a fresh interpreter would take seconds in each of them. One that the script meant to spawn runs
the script's top level again, as it would there.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import random
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

import torch
import torch.distributed as dist

from repro_loader.patching import Patches
from repro_loader.recording.context import here
from repro_loader.settings.platform import CAN_FORK

_TORCH_SPAWN = "torch.multiprocessing.spawn"


class Ranks(Protocol):
    def start_afresh(self) -> None:
        """Give this child the state that a fresh interpreter would have."""

    def become_rank(self, number: int, of: int) -> None: ...

    def run_to_the_end(self, work: Callable[[], object]) -> None: ...


class Spawning:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._started = 0
        self._for_each_device = False  # the processes that are being started are as many as the devices
        self._is_child = False

    def switch_on(self, patches: Patches) -> None:
        if CAN_FORK:
            for module in (sys.modules[_TORCH_SPAWN], torch.multiprocessing):
                patches.wrap(module, "start_processes", self._start_processes)
            patches.wrap(BaseProcess, "start", self._start)
            patches.wrap(dist, "init_process_group", self._join_group)

    def _start_processes(self, original: Any, fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **rest: Any) -> Any:
        self._for_each_device, self._started = nprocs == here.scenario.ranks, 0
        try:
            return original(fn, args, nprocs, *more, **rest)
        finally:
            self._for_each_device = False

    def _start(self, original: Any, process: Any) -> None:
        is_torchs = getattr(process._target, "__module__", "") == _TORCH_SPAWN
        may_be_a_rank = is_torchs or not (process.daemon or here.iterating or dist.is_initialized())
        if here.in_rank and not self._is_child and may_be_a_rank:
            is_fresh = (process._start_method or multiprocessing.get_start_method()) != "fork"
            child = functools.partial(self._child, self._started, is_fresh, random.getstate())
            if is_torchs:  # torch catches the function's errors, so ours must be inside.
                process._args = (functools.partial(child, process._args[0]), *process._args[1:])
            else:
                process.run = functools.partial(child, process.run)
            process._Popen = multiprocessing.get_context("fork").Process._Popen
            self._started += 1
        original(process)

    def _child(self, number: int, is_fresh: bool, state: Any, work: Callable[..., object], *args: Any) -> None:
        self._is_child, here.rank = True, number % here.scenario.ranks

        def run() -> None:
            if is_fresh:
                self._ranks.start_afresh()
            else:
                random.setstate(state)  # Python has reseeded it from the OS, and the harness seeds each rank.
            if self._for_each_device:
                self._ranks.become_rank(number, of=here.scenario.ranks)
            work(*args)

        self._ranks.run_to_the_end(run)

    def _join_group(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Any other child shows only here that it is a rank."""
        if self._is_child and not here.in_rank:
            given = dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args, strict=False)) | kwargs
            rank, size = (given.get(name, -1) for name in ("rank", "world_size"))
            rank = rank if rank >= 0 else int(os.environ["RANK"])
            self._ranks.become_rank(rank, of=size if size > 0 else int(os.environ["WORLD_SIZE"]))
        original(*args, **kwargs)
