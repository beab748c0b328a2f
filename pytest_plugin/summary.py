"""The section at the end of a pytest run. It is built from test reports, so that it works under xdist too."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from repro_loader.report.model import Report

_MOST_PER_TEST = 3  # a test under `@given` checks many pipelines


class Summary:
    def __init__(self) -> None:
        self._pending: list[list[str]] = []
        self._by_test: dict[str, list[list[str]]] = {}

    def add(self, report: Report) -> None:
        from repro_loader.report import text

        findings = [text.finding_title(finding) for finding in report.findings]
        self._pending.append([text.headline(report), *findings, *text.detail_lines(report)])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._pending:
            report.repro_loader, self._pending = self._pending, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if results := getattr(report, "repro_loader", None):
            self._by_test.setdefault(report.nodeid, []).extend(results)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._by_test:
            terminalreporter.section("repro-loader")
        for test, results in sorted(self._by_test.items()):
            terminalreporter.line(test, bold=True)
            for headline, *details in results[-_MOST_PER_TEST:]:
                terminalreporter.line(f"  {headline}", red=headline.startswith("FAILED"))
                for line in details:
                    terminalreporter.line(f"    {line}")
            if len(results) > _MOST_PER_TEST:
                terminalreporter.line(f"  and {len(results) - _MOST_PER_TEST} earlier checks")


def of(config: pytest.Config) -> Summary:
    summary = config.pluginmanager.get_plugin("repro-loader-summary")
    assert isinstance(summary, Summary)
    return summary
