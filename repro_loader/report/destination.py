"""A file that a report is to be written to. It is checked before the runs, so that their time is not lost."""

from __future__ import annotations

import os
from pathlib import Path

from repro_loader.errors import UsageError


class Destination:
    def __init__(self, option: str, name: str) -> None:
        self._option, self.path = option, Path(os.path.expanduser(name)).absolute()
        nearest = next(filter(os.path.exists, (self.path, *self.path.parents)))
        if self.path.is_dir() or name.endswith(("/", os.sep)):
            raise self._refusal("it is a folder; name a file")
        if self.path.suffix == ".py":  # as in `run --html train.py eval.py`, where the option's value was left out
            raise self._refusal("that would overwrite a Python file")
        if nearest != self.path and not nearest.is_dir():
            raise self._refusal(f"{nearest} is not a folder")
        if not os.access(nearest, os.W_OK):
            raise self._refusal(f"{nearest} is not writable")

    def write(self, contents: str | bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from None

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._option}: cannot write {self.path}: {reason}")
