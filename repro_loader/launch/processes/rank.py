"""One rank: a process as `torchrun` would start it, which builds the pipeline and iterates it."""

from __future__ import annotations

import itertools
import multiprocessing
import multiprocessing.process
import os
import random
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from repro_loader.history.events import Devices, Failure, JoinedGroup, OutsideInput, Placed
from repro_loader.launch.driving.consumer import Consumer
from repro_loader.launch.driving.drivers import Driver
from repro_loader.launch.driving.failures import failure_of
from repro_loader.launch.driving.segments import Segment
from repro_loader.launch.driving.source import read_source
from repro_loader.launch.driving.virtual_ranks import run_virtually
from repro_loader.launch.processes.messages import Start
from repro_loader.launch.scripts.running import ScriptRun
from repro_loader.launch.targets import adapters
from repro_loader.launch.targets.job import Job
from repro_loader.launch.targets.pipeline import Pipeline
from repro_loader.launch.targets.signatures import describe_parameters
from repro_loader.patching import Patches
from repro_loader.recording import hooks, install, self_test
from repro_loader.recording.context import emit, here
from repro_loader.recording.definitions import note_definition
from repro_loader.recording.devices import visibility
from repro_loader.recording.files.changes import file_changes
from repro_loader.recording.files.imports import reporting_imports, tell_preloaded_libraries
from repro_loader.recording.loading.invariant import uphold
from repro_loader.recording.randomness import generator_kinds
from repro_loader.recording.resources.census import builds_for, has_stopped_growing
from repro_loader.recording.timing.sections import mark_named_sections
from repro_loader.sandbox.entering import use_temporary_folder
from repro_loader.settings.env import Env, Skip
from repro_loader.settings.layout import Layout
from repro_loader.settings.perturbations import (
    CountResources,
    GiveDevices,
    HideDevices,
    LeaveUnseeded,
    ReadSource,
    Scout,
    WatchInputs,
)
from repro_loader.settings.scenario import Scenario

_OF_THE_AGENT = {
    "ROLE_NAME": "default",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCHELASTIC_USE_AGENT_STORE": "False",  # No agent serves one at the port.
    "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}
_joins = itertools.count()


@dataclass
class Rank:
    job: Job
    request: Start
    segment: Segment
    number: int
    port: int
    shared: Any
    is_spawned: bool = False  # by the script

    @property
    def layout(self) -> Layout:
        return Layout.of(self.segment.scenario, self.request.groups[self.segment.scenario.ranks])

    def run(self) -> Failure | None:
        driver = Driver(self.segment)
        try:
            self._become_rank()
            with Patches() as probes:
                if self.request.unsafe_libraries is not None and self.number == 0:
                    probes.enter_context(reporting_imports(self.request.unsafe_libraries, self.job.own_folders))
                hooks.switched_on += [file_changes] if here.scenario.has(Scout) else []
                hooks.call(lambda probe: probe.rank_begins(probes))
                self._load_and_drive(driver, probes)
        except BaseException as error:  # `sys.exit` in the user's code is a crash like any other
            emit(failure := failure_of(error, driver.phase))
            return failure
        return None

    def _become_rank(self) -> None:
        here.rank, here.rank_pid, here.scenario = self.number, os.getpid(), self.segment.scenario
        install.offer_stacks(f"rank {self.number}")
        process: Any = multiprocessing.current_process()
        process.name, process._identity = "MainProcess", ()
        vars(multiprocessing.process)["_parent_process"] = None
        multiprocessing.set_start_method(here.scenario.start, force=True)
        # A script that starts its own ranks is started once, as on a single node.
        layout = Layout.of(here.scenario.but(ranks=1), ()) if here.scenario.spawns else self.layout
        tell_preloaded_libraries(self.number)
        os.environ.update(layout.variables(self.number), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port))
        if layout.nodes > 1:
            self._move_to_node(layout.node_of(self.number))
        os.environ.update(_OF_THE_AGENT, TORCHELASTIC_RUN_ID=here.meeting.name)
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(here.folder / f"error-{self.number}.json")
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback_interface()
        # Workers use one thread, and a float sum depends on how it is split.
        torch.set_num_threads(1)
        generator_kinds.seed_like_a_fresh_interpreter()
        here.devices = self._choose_devices()
        if here.devices == "simulated":  # transformers would download kernels for the GPU that it sees.
            os.environ["USE_HUB_KERNELS"] = "0"
        # Code that was written for `torchrun` joins the group itself, and a script may choose not to.
        install.active.wrap(dist, "init_process_group", self._join_group)
        if not self.job.script:
            dist.init_process_group("gloo")
        install.install_devices()
        if here.devices:
            emit(Devices(here.devices == "simulated", layout.local_rank(self.number)))

    def seed(self) -> None:
        generator_kinds.seed_like_a_fresh_interpreter()
        seed_globals(here.scenario, self.layout.groups[here.rank])

    def move_to(self, number: int) -> None:
        """The variables that the script has set for itself stay as they are."""
        inherited = Layout.of(here.scenario.but(ranks=1), ()).variables(0)
        ours = self.layout.variables(number)
        os.environ.update({name: ours[name] for name in ours if os.environ.get(name) == inherited[name]})
        self.number, here.rank, self.is_spawned = number, number, True
        tell_preloaded_libraries(number)
        visibility.current.is_settled = False  # A spawned process starts the driver anew.
        multiprocessing.set_start_method(here.scenario.start, force=True)
        if here.devices:
            emit(Devices(here.devices == "simulated", number))

    def _choose_devices(self) -> str:
        scenario = self.segment.scenario
        simulated = "simulated" if here.can_simulate else ""
        if scenario.simulate:
            return simulated
        if scenario.has(HideDevices):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            return ""
        gpus = torch.cuda.device_count()
        if gpus >= scenario.ranks and self.layout.nodes == 1:
            return "real"
        return simulated if gpus or scenario.has(GiveDevices) else ""

    def _move_to_node(self, node: int) -> None:
        """The first node is the machine itself, with its usual temporary folder."""
        emit(Placed(f"node {node}"))
        if node:
            use_temporary_folder(str(here.meeting / f"node-{node}"))

    def _join_group(self, original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        here.has_asked_for_nccl = "nccl" in str(backend or "nccl").lower()
        if here.scenario.spawns and not self.is_spawned:
            raise Skip("the script joins a process group without starting its ranks")
        if not dist.is_initialized():
            emit(JoinedGroup())
            backend = "cpu:gloo,cuda:nccl" if here.devices == "real" and dist.is_nccl_available() else "gloo"
            path = here.meeting / f"group-{self.segment.number}-{next(_joins)}"
            original(
                backend,
                store=dist.FileStore(str(path), here.scenario.ranks),  # type: ignore[attr-defined]
                rank=self.number,
                world_size=here.scenario.ranks,
            )
            sys.excepthook = sys.__excepthook__

    def _load_and_drive(self, driver: Driver, probes: ExitStack) -> None:
        if here.scenario.has(ReadSource):
            self.seed()
            emit(read_source(self.job.load("source")))
            return
        generators = generator_kinds.global_generators()
        before = {name: generator_kinds.fingerprint(generator) for name, generator in generators.items()}
        target, key = self.job.load("target"), self.job.load("key")
        uphold(self.job.load("invariant"))
        mark_named_sections(install.active)
        for name, generator in generators.items():
            if here.scenario.has(WatchInputs) and generator_kinds.fingerprint(generator) != before[name]:
                emit(OutsideInput(f"the state of {name} at import, before any seeding", ""))
        if self.job.script:
            if doubt := self_test.doubt(self_test.scripts):
                raise Skip(doubt)
            self.seed()
            ScriptRun(target, key, self, last_words=probes.close).run()
            return
        if here.scenario.fuzzing and here.scenario.has(Scout) and adapters.is_factory(target):
            emit(describe_parameters(target))
            if not adapters.accepts(target, dict(here.scenario.params)):  # it cannot be built before values are drawn
                return
        if "virtual" in self.job.roles:
            note_definition("target", target)
            run_virtually(self.job.load("virtual"), self._build_virtual)
            return
        scenario, builds = here.scenario, builds_for(here.scenario) if adapters.is_factory(target) else 1
        if builds > 1:
            hooks.call(lambda probe: probe.no_pipeline_left())
        for build in range(builds):
            # Only the first pipeline is recorded. The others are there to be used once and discarded.
            here.muted = build > 0
            here.scenario = (
                scenario.but(epochs=1)
                if build or scenario.get(CountResources) == CountResources(rebuilds=True)
                else scenario
            )
            self._drive(target, key, Driver(self.segment) if build else driver)
            here.muted = False
            if builds > 1:
                hooks.call(lambda probe: probe.no_pipeline_left())
            if has_stopped_growing():
                break

    def _drive(self, target: Any, key: Any, driver: Driver) -> None:
        driver.phase, driver.consumer, here.iterating = "build", Consumer(key), False
        env = make_env(here.scenario, self.layout, self.number, self.shared, driver)
        seed_globals(here.scenario, env.data_rank)
        # Device 0 is current already, and selecting it would cost a CUDA context.
        if here.devices and env.local_rank and not adapters.is_loop(target):
            torch.cuda.set_device(env.local_rank)
            visibility.current.is_settled = False  # That call was ours, so the factory is not too late to choose.
        driver.build_and_run(target, env)

    def _build_virtual(self, scenario: Scenario, layout: Layout, rank: int) -> Pipeline:
        seed_globals(scenario, rank, with_devices=False)
        env = make_env(scenario, layout, rank, self.shared, None)
        return adapters.build(self.job.load("target"), env, dict(scenario.params))


def _loopback_interface() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces for each in addresses if each.address == "127.0.0.1"), "lo")


def make_env(scenario: Scenario, layout: Layout, rank: int, shared: Any, driver: Driver | None) -> Env:
    """The variables say where the rank stands, so this also holds in a group that `torchrun` launched."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return Env(
        rank=rank,
        world_size=scenario.ranks,
        num_workers=scenario.workers,
        start_method=scenario.start,
        seed=scenario.seed,
        device=torch.device("cuda", local_rank) if here.devices else torch.device("cpu"),
        data_rank=layout.groups[rank],
        data_world_size=layout.data_ranks,
        shared=shared,
        _folder=here.meeting,
        _schedule=driver,
        persistent_workers=scenario.persistent_workers,
        prefetch_factor=scenario.prefetch_factor,
        local_rank=local_rank,
        local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", scenario.ranks)),
        node_rank=int(os.environ.get("GROUP_RANK", 0)),
    )


def seed_globals(scenario: Scenario, data_rank: int, *, with_devices: bool = True) -> None:
    if scenario.seeding != "none" and not scenario.has(LeaveUnseeded):
        seed = (scenario.seed + (data_rank if scenario.seeding == "per-rank" else 0)) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        with Patches() as patches:
            # The full call also seeds every kind of accelerator, and formats the whole stack for each.
            patches.set(sys, "tracebacklimit", 0)
            (torch.manual_seed if with_devices else torch.default_generator.manual_seed)(seed)
