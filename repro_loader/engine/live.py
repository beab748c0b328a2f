"""Run scenarios in a process group that someone else launched, and gather the traces on its rank 0."""

from __future__ import annotations

import copy
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from repro_loader.engine import pipeline
from repro_loader.engine.consumer import Consumer
from repro_loader.engine.drivers import Driver
from repro_loader.engine.failures import failure_of
from repro_loader.engine.legs import legs_of
from repro_loader.engine.rank import make_env, seed_globals
from repro_loader.errors import UsageError
from repro_loader.probes import install, torch_private
from repro_loader.probes.context import Context, emit, here
from repro_loader.probes.generators import watch
from repro_loader.probes.sections import marking_named_sections
from repro_loader.scenario.env import Skip
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Devices, Event, Failure, Finished, LockUse, LockWait, SectionVisit
from repro_loader.trace.files import decode, encode, read_events
from repro_loader.trace.trace import Trace


class LiveGroup:
    """Every rank must call the same methods in the same order."""

    def __init__(self, target: Any, options: Options) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise UsageError("attach needs a process group: call it after torch.distributed.init_process_group()")
        self._target, self._options = target, options
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.can_rebuild = pipeline.is_factory(target)
        # Our messages are small and on the CPU, whatever the training group's backend.
        self._group = dist.new_group(backend="gloo")

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def from_rank_0(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def run(self, scenario: Scenario) -> Trace | None:
        """Return the trace of all ranks on rank 0, and None on the others."""
        began = time.monotonic()
        with self._host_folder() as folder:
            self._record(scenario, folder)
            lines = [encode(_on_this_host(event)) for event in read_events(folder) if event.rank == self.rank]
        gathered: list[Any] = [None] * self.ranks
        dist.gather_object(lines, gathered if self.rank == 0 else None, 0, self._group)
        if self.rank:
            return None
        # Each rank's events stay in their own order; times are compared within one rank or one host only.
        events = [decode(line) for lines in gathered for line in lines]
        failed = any(isinstance(event, Failure) for event in events)
        events += [Finished()] * (not failed)
        return Trace(scenario, events, time.monotonic() - began, groups=self._options.groups(self.ranks))

    @contextmanager
    def _host_folder(self) -> Iterator[Path]:
        """Yield one folder for all the ranks of a host, where `env.lock` and the delay plans meet."""
        with tempfile.TemporaryDirectory(prefix="repro-loader-") as own:
            offers: list[Any] = [None] * self.ranks
            dist.all_gather_object(offers, (_host(), own), self._group)
            try:
                yield Path(next(folder for host, folder in offers if host == _host()))
            finally:
                dist.barrier(self._group)

    def _record(self, scenario: Scenario, folder: Path) -> None:
        options, driver = self._options, Driver(legs_of(scenario)[0])
        devices = "real" if torch.cuda.is_available() else ""
        context = Context(
            folder,
            scenario,
            options.ignore,
            options.sections,
            devices,
            self.rank,
            os.getpid(),
            keyed=options.key is not None,
            supervised=False,
        )
        with watch.rewound(), install.installed(context), marking_named_sections():
            if devices:
                emit(Devices(False, int(os.environ.get("LOCAL_RANK", self.rank)), _host()))
            driver.consumer = Consumer(options.key)
            try:
                if self.can_rebuild:
                    env = make_env(scenario, self.rank, options.groups(self.ranks), None, driver)
                    seed_globals(scenario, env.data_rank)
                    driver.build_and_run(self._target, env)
                else:
                    driver.run(self._as_it_is(driver))
            except (Exception, Skip) as error:
                emit(failure_of(error, driver.phase))

    def _as_it_is(self, driver: Driver) -> pipeline.Pipeline:
        # Workers that are alive already would have no probes.
        made = (
            torch_private.without_live_workers(self._target) if isinstance(self._target, DataLoader) else self._target
        )
        env = make_env(here.scenario, self.rank, self._options.groups(self.ranks), None, driver)
        return pipeline.build(lambda env: made, env, {})


def _host() -> str:
    """Each `torchrun` agent counts as a host."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', 0)}"


def _on_this_host(event: Event) -> Event:
    """Locks and clocks belong to one host, so its sections are never compared with another's."""
    if isinstance(event, (SectionVisit, LockWait)):
        event = copy.copy(event)
        event.locks = [LockUse(f"{lock.identity}@{_host()}", lock.name) for lock in event.locks]
        if isinstance(event, LockWait):
            event.wanted = LockUse(f"{event.wanted.identity}@{_host()}", event.wanted.name)
        else:
            event.name = f"{event.name} on {_host()}"
    return event
