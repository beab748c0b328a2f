"""Attach results to the reports of the test that is running."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .marker import Allowance
    from .results import Result

RECORDER = pytest.StashKey["Recorder"]()


class Recorder:
    def __init__(self) -> None:
        self.item: pytest.Item | None = None
        self.snapshots: set[str] = set()  # the names that this test has used
        self.folders: list[Path] = []  # this test's own, which stay real in the runs that it asks for
        self._pending: list[dict[str, Any]] = []

    def add(self, result: Result, allowances: Iterable[Allowance] = ()) -> None:
        self._pending.append({**vars(result), "allowances": list(map(list, allowances))})
        for name, lines in result.findings.items():
            # JUnit XML shows these. The name alone is the key, so that tools can search for it.
            entry = (f"repro-loader:{name}", f"{result.title}: {lines[0]}")
            if self.item and entry not in self.item.user_properties:
                self.item.user_properties.append(entry)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self.item, self.snapshots, self.folders = item, set(), []
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.argname == "tmp_path" and isinstance(value, Path):
            self.folders.append(value)
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._pending:
            report.repro_loader, self._pending = self._pending, []
        return report
