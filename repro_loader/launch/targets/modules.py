"""Import the user's modules from the files that the host knew them by, whatever `sys.path` says."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from operator import attrgetter
from pathlib import Path
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.wording import did_you_mean


@dataclass
class ModuleFiles:
    """An import finder. pytest's `importlib` mode, for one, gives modules names that no search would find."""

    places: dict[str, tuple[str | None, list[str] | None]]  # name: (file, a package's folders)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.places:
            return None
        file, folders = self.places[name]
        if file:
            return spec_from_file_location(name, file, submodule_search_locations=folders)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = folders or []
        return spec

    def remember(self, name: str) -> None:
        """Note where a loaded module and the packages around it came from."""
        while name and name not in self.places:
            module = vars(sys.modules[name]) if name in sys.modules else {}
            self.places[name] = (module.get("__file__"), list(module["__path__"]) if "__path__" in module else None)
            name = name.rpartition(".")[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed, (self.places,)


def _installed(places: dict[str, Any]) -> ModuleFiles:
    sys.meta_path.insert(0, finder := ModuleFiles(places))
    return finder


@dataclass(frozen=True)
class Named:
    """An object that is imported where it is needed."""

    module: str
    attribute: str

    def load(self) -> Any:
        try:
            module = importlib.import_module(self.module)
        except ModuleNotFoundError as error:
            if f"{self.module}.".startswith(f"{error.name}."):
                raise UsageError(f"there is no module named {error.name!r}") from None
            raise
        try:
            return attrgetter(self.attribute)(module)
        except AttributeError:
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == self.module]
            hint = f"; {did_you_mean(self.attribute, own)}" if own else ""
            raise UsageError(f"{self.module} has nothing named {self.attribute!r}{hint}") from None


def locate(text: str, files: ModuleFiles, search_path: list[str]) -> Named:
    """Parse `FILE.py:NAME` or `MODULE:NAME`, and extend `files` and `search_path` so that it can be imported."""
    where, _, attribute = text.replace("::", ":").rpartition(":")
    if not where or not all(part.isidentifier() for part in attribute.split(".")):
        raise UsageError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, got {text!r}")
    if all(part.isidentifier() for part in where.split(".")) and not where.endswith(".py"):
        search_path.insert(0, str(Path.cwd()))
        return Named(where, attribute)
    file = Path(where).expanduser().resolve()
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"there is no Python file {where!r}")
    name, root = file.stem.replace(".", "_"), file.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():  # relative imports need the package
        name, root = f"{root.name}.{name}", root.parent
    if name in (*sys.stdlib_module_names, "__main__", "torch", "numpy"):
        name += "_"
    files.places[name] = (str(file), None)
    search_path.insert(0, str(root))
    search_path += [str(file.parent), str(Path.cwd())]
    return Named(name, attribute)


def load_named(text: str) -> Any:
    """Import `FILE.py:NAME` or `MODULE:NAME` into this process."""
    return locate(text, _installed({}), sys.path).load()
