"""A report as plain text. A finding takes at most 13 lines before they are wrapped."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from repro_loader.report.condensing import condense
from repro_loader.wording import counted

if TYPE_CHECKING:
    from repro_loader.report.model import Finding, Report

# With the marks that reverse or break a line, and the surrogates that stand for a file name's undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LABEL_WIDTH = 13
_NARROW = 60  # columns, below which a deep indent would leave too little for the text


def plain(line: str) -> str:
    """Users' text stays text: it must not move the cursor or set colours. Paths become relative."""
    here = re.escape(os.getcwd() + os.sep)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], re.sub(rf'(?<![^ "]){here}', "", line))


def wrapped(line: str, width: int | None, indent: int = 2) -> list[str]:
    """Break `line` between words, so that a path stays whole. With no `width`, as in a pipe or a log, leave it."""
    if width is None or len(line) <= width:
        return [line]
    hanging = " " * (indent if width >= _NARROW else min(indent, 4))
    return textwrap.wrap(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)


def _row(label: str, value: str) -> str:
    return plain(f"  {label}".ljust(_LABEL_WIDTH) + value)


def replay_line(command: str) -> str:
    return _row("replay", command)


def finding_lines(finding: Finding, width: int | None = None) -> Iterator[str]:
    rows = [("seen with", str(finding.scenario))]
    witness = [line for line in condense(finding.witness) if not finding.message.endswith(line)]  # a crash's last line
    rows += [("" if number else "witness", line) for number, line in enumerate(witness)]
    places = ", ".join(filter(None, [finding.location, *finding.look_at]))
    if places:
        rows.append(("at" if finding.location else "look at", places))
    yield from wrapped(plain(f"{finding.severity} {finding.name}: {finding.message}"), width)
    for row in (*rows, ("fix", finding.fix)):
        yield from wrapped(_row(*row), width, _LABEL_WIDTH)
    yield replay_line(finding.replay_command)  # like the test below it is for pasting, so it is never wrapped
    if finding.regression_test:
        yield from ("", *map(plain, finding.regression_test.splitlines()))


def is_unchecked(report: Report) -> bool:
    """Tell whether nothing at all could be checked."""
    return not report.findings and all(check.status != "passed" for check in report.checks)


def outcome(report: Report) -> str:
    if is_unchecked(report):
        return "NOT CHECKED"
    return "ok" if report.ok else "FAILED"


def unmet_lines(report: Report) -> Iterator[str]:
    for check in report.checks:
        if check.name in report.unmet:
            why = f"was not checked: {check.reason}" if check.status == "not-checked" else "has not passed"
            yield plain(f"required {check.name} {why}")


def _gaps(report: Report) -> list[str]:
    """Return the main things that went unchecked, which an `ok` must not hide."""
    unchecked = {check.name for check in report.checks if check.status == "not-checked"}
    has_coverage = any(check.name == "shard-overlap" for check in report.checks)
    gaps = {
        "ranks": has_coverage and not report._ranks_checked,
        "coverage": bool(unchecked & {"shard-overlap", "missing-samples"}),
        "determinism": "nondeterministic" in unchecked,
    }
    return [name for name, is_gap in gaps.items() if is_gap and not is_unchecked(report)]


def totals(report: Report) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    statuses = Counter(check.status for check in report.checks)
    found = "".join(f"{counted(severities[name], name)}, " for name in ("error", "warning") if severities[name])
    checks = f"{counted(statuses['passed'], 'check')} passed, {statuses['not-checked']} not checked"
    if report.unmet:
        found += f"{counted(len(report.unmet), 'requirement')} not met, "
    if gaps := _gaps(report):
        checks += f"; {', '.join(gaps)} went unchecked"
    if any(trace.is_unprotected for trace in report.traces):
        checks += "; this system cannot keep compiled code or other programs from changing your files"
    return f"{found}{checks} ({counted(len(report.traces), 'run')} in {report.seconds:.1f} s, seed {report.seed})"


def headline(report: Report) -> str:
    return plain(f"{outcome(report)} {report.target}: {totals(report)}")


def _remarks(report: Report) -> Iterator[str]:
    """Yield what was allowed, noted and left unchecked."""
    yield from (f"allowed {finding.name}: {finding.message}" for finding in report.allowed)
    yield from (f"note: {note}" for note in report.notes)
    reasons: dict[str, list[str]] = {}
    for check in report.checks:
        if check.status == "not-checked":
            reasons.setdefault(check.reason, []).append(check.name)
    if reasons:
        yield "not checked:"
    for reason, names in reasons.items():
        yield f"  {', '.join(names) if len(names) < 8 else 'all the rest'}: {reason}"


def report_lines(report: Report, width: int | None = None) -> Iterator[str]:
    """The findings come last, where a terminal leaves them in sight."""
    for remark in (remarks := list(_remarks(report))):
        yield from wrapped(plain(remark), width, 4)
    if remarks:
        yield ""
    for finding in report.findings:
        yield from (*finding_lines(finding, width), "")
    for line in unmet_lines(report):
        yield from wrapped(line, width)
    if report.findings:
        name = report.findings[0].name
        yield from wrapped(f"For a broken and a fixed example, run: repro-loader explain {name}", width)
    yield from wrapped(headline(report), width)
