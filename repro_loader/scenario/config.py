"""Read `[tool.repro-loader]` from `pyproject.toml`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.scenario.options import Options

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_config(folder: Path) -> dict[str, Any]:
    """Return the checked options of the nearest `pyproject.toml` at or above `folder`."""
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    if (file := next(filter(Path.is_file, files), None)) is None:
        return {}
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("repro-loader", {})
        values = {name.replace("-", "_"): value for name, value in table.items()}
        Options.parse(table)
    except (OSError, ValueError) as error:
        raise UsageError(f"{file}: {error}") from None
    if ".py:" in values.get("setup", ""):
        values["setup"] = str(file.parent / values["setup"])
    return values
