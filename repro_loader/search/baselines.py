"""A baseline lists known findings, each by its name and its place in the code, whatever line that has moved to."""

from __future__ import annotations

import ast
import json
import os
import re
import tokenize
from collections.abc import Collection
from pathlib import Path

import filelock
import msgspec

from repro_loader.errors import UsageError
from repro_loader.report.finding import file_and_line

FORMAT = 1


class Known(msgspec.Struct, frozen=True, order=True):
    target: str
    name: str
    file: str = ""  # relative to the baseline
    scope: str = ""  # the classes and functions around it
    code: str = ""


class _Stored(msgspec.Struct):
    format: int
    findings: list[msgspec.Raw]


class Baseline:
    def __init__(self, name: str) -> None:
        self._path = Path(name).expanduser().absolute()

    def entry(self, target: str, name: str, site: str) -> Known:
        if not (place := file_and_line(site)):
            return Known(target, name)
        file, line = place
        try:
            with tokenize.open(file) as opened:
                source = opened.read()
            nodes, code = ast.walk(ast.parse(source)), source.split("\n")[line - 1]
        except (OSError, SyntaxError, ValueError, IndexError):  # It is a notebook's cell, or has changed since.
            return Known(target, name)
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        around = [
            each.name for each in nodes if isinstance(each, kinds) and each.lineno <= line <= (each.end_lineno or 0)
        ]
        # An installed package lies elsewhere on another machine.
        file = re.split(r"(?:site|dist)-packages[/\\]", os.path.relpath(file, self._path.parent))[-1]
        return Known(target, name, Path(file).as_posix(), ".".join(around), " ".join(code.split()))

    def read(self, *, may_be_absent: bool = False) -> set[Known]:
        if may_be_absent and not self._path.exists():
            return set()
        try:
            stored = msgspec.json.decode(self._path.read_text(encoding="utf-8-sig"), type=_Stored)
            if stored.format != FORMAT:
                raise ValueError(f"it has format {stored.format}, and this version reads {FORMAT}")
            return {msgspec.json.decode(each, type=Known) for each in stored.findings}
        except FileNotFoundError:
            raise UsageError(f"baseline: there is no {self._path}; update_baseline writes it") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"baseline: {self._path} cannot be read: {error}") from None

    def update(self, found: set[Known], target: str, settled: Collection[str]) -> None:
        """Add what was found. Of this target's other entries, those go whose checks have given a verdict."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.SoftFileLock(f"{self._path}.lock", timeout=60):  # xdist's workers all write to it.
            # Several pipelines that have no name may share one description.
            is_one_pipeline = "<" not in target
            stale = {each for each in self.read(may_be_absent=True) if each.target == target and each.name in settled}
            entries = sorted((self.read(may_be_absent=True) - (stale if is_one_pipeline else set())) | found)
            text = json.dumps({"format": FORMAT, "findings": msgspec.to_builtins(entries)}, indent=2)
            (draft := self._path.with_name(f".{self._path.name}.draft")).write_text(text + "\n", encoding="utf-8")
            draft.replace(self._path)
