"""A target and its settings, packed by the host for the processes that run it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro_loader.engine.carrying import Cargo
from repro_loader.engine.modules import ModuleFiles, Named, locate
from repro_loader.errors import UsageError
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.scenario.script import Script
from repro_loader.trace.fields import is_a


@dataclass
class Job:
    named: dict[str, Named]  # by role: target, setup or key
    cargo: Cargo
    roles: set[str]
    module_files: dict[str, Any]
    search_path: list[str]
    directory: str
    variables: dict[str, str]
    ignore: tuple[str, ...]
    sections: tuple[str, ...]
    timeout: float
    is_script: bool

    @classmethod
    def pack(cls, target: Any, options: Options, virtual: list[Scenario] | None = None) -> Job:
        if not (
            isinstance(target, (str, Script)) or callable(target) or hasattr(target, "__iter__") or is_indexed(target)
        ):
            raise UsageError(f"the target is {target!r}; expected a loader, dataset or sampler, or a function for one")
        if is_a(target, "torch.utils.data", "DataLoader"):
            from repro_loader.probes.torch_private import without_live_workers

            target = without_live_workers(target)
        files, search_path = ModuleFiles({}), [entry or os.getcwd() for entry in map(str, sys.path)]
        given = {"target": target, "setup": options.setup, "key": options.key, "virtual": virtual}
        named = {
            role: locate(value, files, search_path)
            for role, value in given.items()
            if isinstance(value, str) and role != "key"
        }
        live = {role: value for role, value in given.items() if value is not None and role not in named}
        cargo = Cargo.pack(live, files)
        for name in options.sections:
            _remember_loaded(files, name)
        return cls(
            named,
            cargo,
            {*named, *live},
            files.places,
            search_path,
            os.getcwd(),
            dict(os.environ),
            options.ignore,
            options.sections,
            options.timeout,
            isinstance(target, Script),
        )

    def load(self, role: str) -> Any:
        return self.named[role].load() if role in self.named else self.cargo.unpacked.get(role)


def is_indexed(value: Any) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _remember_loaded(files: ModuleFiles, dotted: str) -> None:
    while dotted and dotted not in sys.modules:
        dotted = dotted.rpartition(".")[0]
    if dotted and dotted != "__main__":
        files.remember(dotted)


def name_of(target: Any) -> str:
    """Return `FILE.py:FUNCTION` where a function can be found again that way, and a description in <> otherwise."""
    if isinstance(target, (str, Script)):
        return str(target)
    name = getattr(target, "__qualname__", None)
    module = sys.modules.get(getattr(target, "__module__", ""))
    file = getattr(module, "__file__", None)
    if name and file and getattr(module, name, None) is target:
        path = Path(file).resolve()
        return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{name}"
    return f"<{name.replace('.<locals>', '') if name else type(target).__name__}>"
