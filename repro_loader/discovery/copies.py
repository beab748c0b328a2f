"""Bring a discovered loader to life in a rank. Unpickling it in the test's process would reset local classes."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from repro_loader.discovery.first_pass import FirstPass, States, restore
from repro_loader.launch.targets.modules import ModuleFiles
from repro_loader.launch.targets.transport import Cargo, Definitions
from repro_loader.settings.env import Env, Skip

WORKER_ONLY = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")


@dataclass
class Construction:
    """The call that made a loader of a subclass, which may have derived more from the worker count."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    states: States

    def repeat(self, loader: Any, workers: int) -> None:
        """This is done in place, since a wrapper may hold the loader."""
        signature = inspect.signature(type(loader).__init__)
        bound = signature.bind(loader, *self.args, **self.kwargs)
        rest = next((name for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD), None)
        keywords = bound.arguments.setdefault(rest, {}) if rest else {}
        (bound.arguments if "num_workers" in signature.parameters else keywords)["num_workers"] = workers
        for name in () if workers else WORKER_ONLY:
            keywords.pop(name, None)
            if name in signature.parameters and signature.parameters[name].default is not signature.empty:
                bound.arguments[name] = signature.parameters[name].default
        vars(loader).clear()
        type(loader).__init__(*bound.args, **bound.kwargs)
        if loader.num_workers != workers:
            raise Skip(f"the constructor of {type(loader).__name__} chooses the worker count itself")


@dataclass
class Copy:
    """A factory for the outermost wrapper, or for the loader if it has none."""

    cargo: Cargo
    files: ModuleFiles
    is_constructed_again: bool

    def __call__(self) -> Any:
        from repro_loader.recording.context import here

        objects = self.unpack()
        if self.is_constructed_again:
            objects["construction"].repeat(objects["loader"], here.scenario.workers)
        return objects["outermost"]

    def unpack(self) -> dict[str, Any]:
        from repro_loader.recording.install import inherit

        inherit("repro_loader.discovered_modules", self.files)
        inherit("repro_loader.definitions", Definitions(self.cargo.definitions))
        objects = Cargo(self.cargo.objects, self.cargo.definitions).unpacked
        inherit("repro_loader.finalizers", objects["finalizers"])
        return objects


@dataclass
class Rehearsal:
    """A factory that fails unless the copy, at the test's own settings, gives the test's own batches."""

    copy: Copy
    first_pass: FirstPass

    def __call__(self, env: Env) -> range:
        objects = self.copy.unpack()
        loader = objects["loader"]
        if self.copy.is_constructed_again:
            restore(objects["construction"].states)
            objects["construction"].repeat(loader, loader.num_workers)
        if self.first_pass.outcomes:
            self.first_pass.repeat(objects["outermost"], loader)
        return range(1)
