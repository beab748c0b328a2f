"""Find the mocks and patches that a loader depends on. A fresh process would run the real thing in their place."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from repro_loader.probes.callsite import origin_of
from repro_loader.probes.patching import Patches
from repro_loader.probes.reach import names_in


class StandIns(Patches):
    """While entered, it knows what `monkeypatch.setattr` has put into modules and classes."""

    def __init__(self) -> None:
        super().__init__()
        self._patched: dict[pytest.MonkeyPatch, set[tuple[str, int]]] = {}  # each name, and the id of its value

    def __enter__(self) -> StandIns:
        self.wrap(pytest.MonkeyPatch, "setattr", self._setattr)
        self.wrap(pytest.MonkeyPatch, "undo", self._undo)
        return self

    def _setattr(self, original: Any, monkeypatch: Any, target: Any, name: Any, *rest: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        original(monkeypatch, target, name, *rest, **keywords)
        if isinstance(target, str):  # the form with a dotted path, where `name` is the value
            self._patched.setdefault(monkeypatch, set()).add((target.rpartition(".")[2], id(name)))
        elif isinstance(target, (type, types.ModuleType)):
            self._patched.setdefault(monkeypatch, set()).add((name, id(rest[0] if rest else keywords["value"])))

    def _undo(self, original: Any, monkeypatch: Any) -> None:
        self._patched.pop(monkeypatch, None)
        original(monkeypatch)

    def find(self, reached: Iterable[tuple[str, Any]]) -> str | None:
        """Describe the first stand-in among these `(path, value)` pairs, or among what their code names."""
        mock = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
        patched = {patch for patches in self._patched.values() for patch in patches}
        for entry in reached:
            for path, value in (entry, *_named_by(entry[1])):
                if issubclass(type(value), mock):
                    return f"{path} is a mock"
                # An instance's attributes travel with it, whatever they hold.
                if (path.rpartition(".")[2], id(value)) in patched and not path.startswith("loader."):
                    return f"{path} is monkeypatched, which other processes would not see"
        return None


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield the builtins and the attributes of modules that a function of the user's mentions."""
    if type(function) is not types.FunctionType or origin_of(function) != "user":
        return
    names = names_in(function)
    spaces = [("", function.__globals__), ("", vars(builtins))]
    for prefix, space in spaces:
        for name in filter(space.__contains__, names):
            yield prefix + name, (value := space[name])
            if issubclass(type(value), types.ModuleType) and all(vars(value) is not seen for _, seen in spaces):
                spaces.append((f"{prefix}{name}.", vars(value)))
