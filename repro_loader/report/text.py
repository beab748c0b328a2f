"""A report as plain text."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from repro_loader.scenario.scenario import counted

if TYPE_CHECKING:
    from repro_loader.report.model import Finding, Report

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def plain(line: str) -> str:
    """Users' text stays text: it must not move the cursor or set colours. Paths become relative."""
    here = re.escape(os.getcwd() + os.sep)
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], re.sub(rf'(?<![^ "]){here}', "", line))


def finding_title(finding: Finding) -> str:
    return plain(f"{finding.severity} {finding.name}: {finding.message}")


def finding_lines(finding: Finding) -> Iterator[str]:
    rows = [("seen with", str(finding.scenario))]
    rows += [("" if number else "witness", line) for number, line in enumerate(finding.witness)]
    rows += [("at", finding.location)] if finding.location else []
    rows += [("fix", finding.fix), ("replay", f"repro-loader replay {finding.replay}")]
    yield finding_title(finding)
    yield from (plain(f"  {label:<10} {value}") for label, value in rows)
    if finding.regression_test:
        yield from ("", *map(plain, finding.regression_test.splitlines()))


def headline(report: Report) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    statuses = Counter(check.status for check in report.checks)
    outcome = "FAILED" if not report.ok else "ok" if statuses["passed"] else "NOT CHECKED"
    found = "".join(f"{counted(severities[name], name)}, " for name in ("error", "warning") if severities[name])
    checks = f"{counted(statuses['passed'], 'check')} passed, {statuses['not-checked']} not checked"
    runs = f"{counted(len(report.traces), 'run')} in {report.seconds:.1f} s, seed {report.seed}"
    return plain(f"{outcome} {report.target}: {found}{checks} ({runs})")


def detail_lines(report: Report) -> Iterator[str]:
    """Yield what was allowed, noted and left unchecked."""
    yield from (plain(f"allowed {finding.name}: {finding.message}") for finding in report.allowed)
    yield from (plain(f"note: {note}") for note in report.notes)
    reasons: dict[str, list[str]] = {}
    for check in report.checks:
        if check.status == "not-checked":
            reasons.setdefault(check.reason, []).append(check.name)
    if reasons:
        yield "not checked:"
    for reason, names in reasons.items():
        yield plain(f"  {', '.join(names) if len(names) < 8 else 'all the rest'}: {reason}")


def report_lines(report: Report) -> Iterator[str]:
    for finding in report.findings:
        yield from finding_lines(finding)
        yield ""
    yield from detail_lines(report)
    yield headline(report)
