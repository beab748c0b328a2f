"""A target and its settings, packed by the host for the processes that run it."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.history.values.fields import is_a
from repro_loader.launch.targets.modules import ModuleFiles, Named, locate
from repro_loader.launch.targets.transport import Cargo
from repro_loader.settings.mixture import Mixture
from repro_loader.settings.options import Options
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.script import Script

CURRENT_TEST = "PYTEST_CURRENT_TEST"
BATCH_METHODS = ("next_batch", "get_batch", "__next__")


@dataclass
class Job:
    named: dict[str, Named]  # by role: target, setup, source or invariant
    cargo: Cargo
    roles: set[str]
    module_files: dict[str, Any]
    search_path: list[str]
    directory: str
    variables: dict[str, str]
    ignore: tuple[str, ...]
    sections: tuple[str, ...]
    timeout: float
    script: str  # its path, if the target is one
    mixture: Mixture | None
    # What each run finds at these paths in place of what is there; None where it finds nothing.
    files: dict[str, bytes | None] = field(default_factory=dict)

    @classmethod
    def pack(cls, target: Any, options: Options, virtual: list[Scenario] | None = None) -> Job:
        if not (isinstance(target, (str, Script)) or callable(target) or has_batches(target) or is_indexed(target)):
            raise UsageError(f"the target is {target!r}; expected a loader, dataset or sampler, or a function for one")
        files, search_path = ModuleFiles({}), [entry or os.getcwd() for entry in map(str, sys.path)]
        given = {"target": target, "setup": options.setup, "key": options.key, "source": options.source}
        given |= {"invariant": options.invariant, "virtual": virtual}
        named = {
            role: locate(value, files, search_path)
            for role, value in given.items()
            if isinstance(value, str) and role != "key"
        }
        live = {role: value for role, value in given.items() if value is not None and role not in named}
        with ExitStack() as stack:
            if is_a(target, "torch.utils.data", "DataLoader"):
                from repro_loader.recording.torch_private import live_workers_set_aside

                stack.enter_context(live_workers_set_aside(target))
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
            target.path if isinstance(target, Script) else "",
            options.mixture,
        )

    @property
    def surroundings(self) -> Hashable:
        """Equal for two jobs that would import the same libraries in the same way, as the tests of one module do."""
        variables = {name: value for name, value in self.variables.items() if name != CURRENT_TEST}
        modules = [sorted(self.module_files.items()), [named.module for named in self.named.values()]]
        return repr([sorted(variables.items()), self.directory, self.search_path, modules, self.script])

    @property
    def own_folders(self) -> tuple[str, ...]:
        """Where the user's project lies: the working directory, and beside each file that the job names."""
        files = [self.script, *self.files, *(file for file, _ in self.module_files.values())]
        folders = [self.directory, *(os.path.dirname(os.path.abspath(file)) for file in files if file)]
        return tuple(os.path.join(folder, "") for folder in folders)

    def load(self, role: str) -> Any:
        return self.named[role].load() if role in self.named else self.cargo.unpacked.get(role)


def has_batches(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("__iter__", "train_dataloader", *BATCH_METHODS))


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
