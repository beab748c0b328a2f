"""Keep a discovered loader as it is now, so that it can be checked after its test has consumed it."""

from __future__ import annotations

import hashlib
import os
import types
import warnings
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from repro_loader.discovery.stand_ins import StandIns
from repro_loader.engine.carrying import Cargo, Definitions
from repro_loader.engine.job import Job
from repro_loader.engine.modules import ModuleFiles
from repro_loader.probes.reach import reachable
from repro_loader.scenario.options import Options
from repro_loader.trace.digest import digest_leaf
from repro_loader.trace.fields import BY_TEXT, SCALARS, is_a, is_array

# Python adds these to a class when it is first pickled or inspected.
_CACHES = (".__slotnames__", ".__annotations__")


@dataclass
class Frozen:
    """A factory that unpickles the loader in a rank. Doing that in the test's process would reset local classes."""

    cargo: Cargo
    files: ModuleFiles

    def __call__(self) -> Any:
        from repro_loader.probes.install import inherit

        inherit("repro_loader.discovered_modules", self.files)
        inherit("repro_loader.definitions", Definitions(self.cargo.definitions))
        return Cargo(self.cargo.objects, self.cargo.definitions).unpacked["target"]


@dataclass
class Capture:
    title: str
    site: str
    identity: str = ""  # equal for loaders that would get the same verdict
    target: Frozen | None = None
    obstacle: str = ""  # why there is no target
    workers: int = 0
    has_distributed_sampler: bool = False
    paths: list[str] = field(default_factory=list)  # the files and folders that it names


def capture(loader: Any, site: str, stand_ins: StandIns) -> Capture:
    """Never raises, since this runs inside the user's test."""
    dataset = type(vars(loader).get("dataset")).__name__
    result = Capture(f"{type(loader).__name__} of {dataset} built at {site}", site)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the test may be counting them
            _fill(result, loader, stand_ins)
    except Exception as error:
        cause = error.__cause__ or error
        result.obstacle = f"it cannot be copied to other processes ({type(cause).__name__}: {cause})"
    return result


def _fill(result: Capture, loader: Any, stand_ins: StandIns) -> None:
    from repro_loader.probes.torch_private import override_workers, without_live_workers

    clone = without_live_workers(loader)
    override_workers(clone, 1)  # the matrix varies them anyway
    reached = list(reachable({"loader": clone}))
    if stand_in := stand_ins.find(reached):
        result.obstacle = stand_in
        return
    traits = [(path, _trait(value)) for path, value in reached if not any(name in path for name in _CACHES)]
    result.identity = hashlib.sha256(ascii(traits).encode()).hexdigest()
    result.workers = loader.num_workers
    result.has_distributed_sampler = any(is_a(value, "torch.utils.data", "DistributedSampler") for _, value in reached)
    names = (str(value) for _, value in reached if issubclass(type(value), (str, PurePath)))
    result.paths = [name for name in names if os.path.isabs(name) and os.path.exists(name)]
    job = Job.pack(loader, Options())
    result.target = Frozen(job.cargo, ModuleFiles(job.module_files))


def _trait(value: Any) -> Any:
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__.co_filename, value.__code__.co_firstlineno, value.__code__.co_code, _literals(value)
    if issubclass(kind, type) or kind is types.BuiltinFunctionType:
        return value.__module__, value.__qualname__
    if is_array(value) and "float" in str(getattr(value, "dtype", "")) and value.ndim:
        return str(value.dtype), value.shape  # a fixture that draws new features each time still makes one loader
    if is_array(value) or issubclass(kind, (*SCALARS, *BY_TEXT)):
        return digest_leaf(value)
    return kind.__qualname__, len(value) if kind in (list, tuple, dict, set, frozenset) else None


def _literals(function: types.FunctionType) -> list[Any]:
    """These tell apart two lambdas on one line."""
    code = function.__code__
    return [*code.co_names, *(constant for constant in code.co_consts if type(constant) in SCALARS)]
