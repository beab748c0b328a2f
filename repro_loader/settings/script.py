"""An unmodified training script as a target."""

from __future__ import annotations

import json
from dataclasses import dataclass

CHECKPOINT = "{checkpoint}"  # in the arguments for a restart
_PREFIX = "script:"


@dataclass(frozen=True)
class Script:
    path: str  # or the name of a module
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    restart_arguments: tuple[str, ...] = ()  # added for a restart; tokens hold them among the options
    # What its launch line says.
    variables: tuple[tuple[str, str], ...] = ()
    ranks_per_node: int = 0  # 0 where it names no count
    nodes: int = 1

    def __str__(self) -> str:
        # The third item names one loader in some tokens. All loaders are replayed, so it is not read.
        items = [self.path, self.arguments, ""]
        items += ["module"] if self.is_module else []
        return _PREFIX + json.dumps([*items, dict(self.variables)] if self.variables else items)

    @classmethod
    def parse(cls, name: str) -> Script | None:
        """Undo `str`, or return None for the name of another kind of target."""
        if not name.startswith(f"{_PREFIX}["):
            return None
        path, arguments, _, *marks = json.loads(name.removeprefix(_PREFIX))
        variables = marks[-1] if marks and isinstance(marks[-1], dict) else {}
        return cls(path, tuple(arguments), "module" in marks, variables=tuple(variables.items()))
