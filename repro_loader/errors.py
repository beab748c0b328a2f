"""The exceptions that repro-loader raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from repro_loader.report.model import Report


class ReproLoaderError(Exception):
    """The base of every exception below."""


class UsageError(ReproLoaderError, ValueError):
    """A bad option or target. It says nothing about the pipeline."""


class HarnessError(ReproLoaderError, RuntimeError):
    """The harness could not do its own work, for example because its server was killed."""


class _Verdict(ReproLoaderError, AssertionError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class CheckFailed(_Verdict):
    """The pipeline has at least one error finding. `report` holds them all."""


class NotChecked(_Verdict):
    """An assertion had nothing to look at, so it must not count as passed. `report` says why."""
