"""An unmodified training script as a target."""

from __future__ import annotations

import json
from dataclasses import dataclass

_PREFIX = "script:"


@dataclass(frozen=True)
class Script:
    path: str
    arguments: tuple[str, ...] = ()
    use: str = ""  # the loader to watch and the place where it is iterated; with "", a run only lists them

    def __str__(self) -> str:
        return _PREFIX + json.dumps([self.path, self.arguments, self.use])

    @classmethod
    def parse(cls, name: str) -> Script | None:
        """Undo `str`, or return None for the name of another kind of target."""
        if not name.startswith(f"{_PREFIX}["):
            return None
        path, arguments, use = json.loads(name.removeprefix(_PREFIX))
        return cls(path, tuple(arguments), use)
