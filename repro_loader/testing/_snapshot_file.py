"""A snapshot as stored data. Its format is the version of its digests, and every version can still be compared."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from repro_loader.errors import UsageError
from repro_loader.settings.scenario import DIGEST_VERSION

_FORMATS = range(1, DIGEST_VERSION + 1)


class Row(NamedTuple):
    """A digest for each field of one batch, or of the batches `first` to `last` together."""

    epoch: int
    rank: int
    first: int
    last: int
    fields: dict[str, str]


@dataclass
class Snapshot:
    settings: dict[str, Any]
    versions: dict[str, str]  # never compared: they only help to explain a difference
    rows: list[Row]
    format: int = DIGEST_VERSION
    samples: str = ""  # a recording of the first batches, in base64, which tells what kind of change there is

    @classmethod
    def read(cls, path: Path) -> Snapshot:
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            if stored["format"] in _FORMATS:
                rows = [
                    Row(int(row["epoch"]), int(row["rank"]), int(row["first"]), int(row["last"]), dict(row["fields"]))
                    for row in stored["batches"]
                ]
                about = dict(stored["settings"]), dict(stored["versions"])
                return cls(*about, rows, int(stored["format"]), str(stored.get("samples", "")))
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise UsageError(f"the snapshot {path} cannot be read ({type(error).__name__}: {error})") from None
        raise UsageError(
            f"the snapshot {path} has format {stored['format']!r}, and this version reads 1 to {DIGEST_VERSION}"
        )

    def write(self, path: Path) -> None:
        """Replace the file in one step. Each row is one line, so that a diff shows which batches changed."""
        head = {"format": self.format, "settings": self.settings, "versions": self.versions}
        head |= {"samples": self.samples} if self.samples else {}
        lines = [f'  "{name}": {json.dumps(value, sort_keys=True)},' for name, value in head.items()]
        rows = ",\n".join(f"    {json.dumps(row._asdict())}" for row in self.rows)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text("\n".join(["{", *lines, '  "batches": [', rows, "  ]", "}", ""]), "utf-8", newline="\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
