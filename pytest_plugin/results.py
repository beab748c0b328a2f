"""What a check leaves on its test's report. It holds builtin values only, so that xdist can send it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from repro_loader.report import text
from repro_loader.report.model import Report
from repro_loader.report.text import plain as plain

__all__ = ["Result", "plain"]


@dataclass
class Result:
    title: str
    identity: str = ""  # equal where tests share one check of one loader
    skipped: str = ""  # why nothing at all was checked
    remark: str = ""  # something that was done in place of a check, such as storing a snapshot
    errors: dict[str, list[str]] = field(default_factory=dict)  # by name, the lines of each finding
    warnings: dict[str, list[str]] = field(default_factory=dict)
    allowed: dict[str, str] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)  # by name, the reason
    notes: list[str] = field(default_factory=list)
    allowances: list[list[str]] = field(default_factory=list)  # [owner, name, reason]

    @classmethod
    def of(cls, report: Report) -> Result:
        result = cls(plain(report.target), notes=list(map(plain, report.notes)))
        for finding in report.findings:
            group = result.errors if finding.severity == "error" else result.warnings
            group[finding.name] = list(text.finding_lines(finding))
        result.allowed = {finding.name: plain(finding.message) for finding in report.allowed}
        unchecked = {check.name: plain(check.reason) for check in report.checks if check.status == "not-checked"}
        if len(unchecked) == len(report.checks):
            result.skipped = (result.notes or ["no scenario ran to its end"])[0]
            result.notes = []
        else:
            result.checks, result.unchecked = [check.name for check in report.checks], unchecked
        return result

    @property
    def findings(self) -> dict[str, list[str]]:
        return {**self.errors, **self.warnings}


def replayed_by(command: str, lines: Iterable[str]) -> list[str]:
    """Put `command` in the place of each replay token, which is of no use for a target that has no name."""
    return [plain(f"  {'replay':<10} {command}") if line.startswith("  replay ") else line for line in lines]
