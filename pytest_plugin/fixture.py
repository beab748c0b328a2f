"""The object behind the `repro` fixture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from repro_loader import api
from repro_loader.errors import CheckFailed, NotChecked, ReproLoaderError
from repro_loader.report.model import Report
from repro_loader.trace.trace import Trace


def _check_or_raise(target: Any, **options: Any) -> Report:
    report = api.check(target, **options)
    report.raise_for_errors()
    if not any(check.status == "passed" for check in report.checks):
        raise NotChecked(f"{report.target}: no scenario ran. {' '.join(report.notes[:1])}", report)
    return report


class Repro:
    """The functions of `repro_loader`, with this pytest run's options as their defaults.

    An error finding raises `CheckFailed`, an `AssertionError`. With nothing to look at, the test is skipped.
    """

    def __init__(self, defaults: dict[str, Any], on_report: Callable[[Report], None]) -> None:
        self._defaults, self._on_report = defaults, on_report

    def __repr__(self) -> str:
        return "repro"

    def _call(self, function: Callable[..., Any], *targets: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            result = function(*targets, **options)
        except ReproLoaderError as error:
            if isinstance(error, (CheckFailed, NotChecked)):
                self._on_report(error.report)
            if isinstance(error, NotChecked):
                raise pytest.skip.Exception(str(error), _use_item_location=True) from None
            raise error.with_traceback(None) from None  # the harness's frames say nothing about the pipeline
        if isinstance(result, Report):
            self._on_report(result)
        return result

    def _judge(self, function: Callable[..., Report], *targets: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        report: Report = self._call(function, *targets, **{**self._defaults, **options})
        return report

    def check(self, target: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(_check_or_raise, target, **options)

    def assert_deterministic(self, target: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(api.assert_deterministic, target, **options)

    def assert_exclusive(self, target: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(api.assert_exclusive, target, **options)

    def assert_sharded(self, target: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(api.assert_sharded, target, **options)

    def assert_pinned(self, target: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(api.assert_pinned, target, **options)

    def assert_disjoint(self, train: Any, validation: Any, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._judge(api.assert_disjoint, train, validation, **options)

    def record(self, target: Any, **options: Any) -> Trace:
        __tracebackhide__ = True
        matrix = ("ranks", "workers", "start", "delays")
        defaults = {name: value for name, value in self._defaults.items() if name not in matrix}
        trace: Trace = self._call(api.record, target, **{**defaults, **options})
        return trace
