"""A report as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from repro_loader.report.finding import finding_lines
from repro_loader.report.lines import plain, wrapped
from repro_loader.report.results import Results
from repro_loader.wording import counted

# Where these went unchecked, that is said before any note.
_FOREMOST = ("shard-overlap", "missing-samples", "nondeterministic", "repeated-epoch")
_MOST_GAPS = 3  # With what was examined and the verdict, a clean check takes five lines.
_MOST_NAMES = 7


def is_unchecked(report: Results) -> bool:
    """Tell whether nothing at all could be checked, or the program could not be run as it is meant to."""
    if report.obstacle:
        return report.ok
    return not report.findings and all(check.status != "passed" for check in report.checks)


def outcome(report: Results) -> str:
    if is_unchecked(report):
        return "NOT CHECKED"
    return "ok" if report.ok else "FAILED"


def unmet_lines(report: Results) -> Iterator[str]:
    for check in report.checks:
        if check.name in report.unmet:
            why = f"was not checked: {check.reason}" if check.status == "not-checked" else "has not passed"
            yield plain(f"required {check.name} {why}")


def _gaps(report: Results) -> list[str]:
    """Return the main things that went unchecked, which an `ok` must not hide."""
    unchecked = {check.name for check in report.checks if check.status == "not-checked"}
    overlap = next((check.status for check in report.checks if check.name == "shard-overlap"), None)
    gaps = {
        "ranks": overlap is not None and not report._ranks_checked,
        "coverage": overlap != "failed" and bool(unchecked & {"shard-overlap", "missing-samples"}),
        "determinism": "nondeterministic" in unchecked,
    }
    return [name for name, is_gap in gaps.items() if is_gap and not is_unchecked(report)]


def totals(report: Results) -> str:
    severities = Counter(finding.severity for finding in report.findings)
    statuses = Counter(check.status for check in report.checks)
    found = "".join(f"{counted(severities[name], name)}, " for name in ("error", "warning") if severities[name])
    parts = Counter(check.part for check in report.checks if check.part).most_common(1)
    in_part = "".join(f" ({count} {part})" for part, count in parts)
    unchecked = sum(check.status == "not-checked" and check.applies for check in report.checks)
    checks = f"{counted(statuses['passed'], 'check')} passed{in_part}, {unchecked} not checked"
    if report.obstacle:
        checks += f"; {report.obstacle}"
    if report.unmet:
        found += f"{counted(len(report.unmet), 'requirement')} not met, "
    if gaps := _gaps(report):
        checks += f"; {', '.join(gaps)} went unchecked"
    if any(trace.is_unprotected for trace in report.traces):
        checks += "; this system cannot keep compiled code or other programs from changing your files"
    return f"{found}{checks} ({counted(len(report.traces), 'run')} in {report.seconds:.1f} s, seed {report.seed})"


def headline(report: Results) -> str:
    return plain(f"{outcome(report)} {report.target}: {totals(report)}")


def _span(counts: Collection[int], noun: str) -> str:
    return f"{min(counts)} to {max(counts)} {noun}s" if len(counts) > 1 else counted(min(counts), noun)


def _examined(report: Results) -> Iterator[str]:
    if runs := [trace for trace in report.traces if trace.completed]:
        ranks, workers = {trace.scenario.ranks for trace in runs}, {trace.workers or 0 for trace in runs}
        starts = " and ".join(sorted({trace.start for trace in runs if trace.start}))
        counts = f"{_span(ranks, 'rank')} with {_span(workers, 'worker')}" + (f" ({starts})" if starts else "")
        yield f"examined: {'; '.join([counts, *filter(None, report._asides.values())])}"


def _unchecked(report: Results, verbose: bool) -> dict[str, list[str]]:
    """Return the names for each reason, those with a foremost check first."""
    reasons: dict[str, list[str]] = {}
    for check in sorted(report.checks, key=lambda check: check.name not in _FOREMOST):
        if check.status == "not-checked" and (check.applies or verbose):
            reasons.setdefault(check.reason, []).append(check.name)
    return reasons


def _named(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else counted(len(names), "check")


def _in_full(report: Results, verbose: bool) -> Iterator[str]:
    yield from (f"note: {note}" for note in report.notes)
    yield from (f"passed {check.name} {check.part}" for check in report.checks if verbose and check.part)
    for reason, names in _unchecked(report, verbose).items():
        yield f"not checked: {', '.join(names) if verbose else _named(names)}: {reason}"


def _in_brief(report: Results) -> Iterator[str]:
    """Yield the gaps that matter most. The last line names the others."""
    gaps = [(f"not checked: {_named(names)}: {why}", names) for why, names in _unchecked(report, False).items()]
    foremost = sum(names[0] in _FOREMOST for _, names in gaps)
    gaps[foremost:foremost] = [(f"note: {note}", []) for note in report.notes if note not in report._asides]
    shown = gaps if len(gaps) <= _MOST_GAPS else gaps[: _MOST_GAPS - 1]
    yield from (line for line, _ in shown)
    if rest := [names for _, names in gaps[len(shown) :]]:
        names, notes = [name for each in rest for name in each], rest.count([])
        parts = [f"why {_named(names)} went unchecked"] * bool(names) + [counted(notes, "more note")] * bool(notes)
        yield f"-v shows {', and '.join(parts)}"


def _remarks(report: Results, verbose: bool) -> Iterator[str]:
    """Where nothing could be checked, any note may hold the cause."""
    yield from (f"allowed {finding.name}: {finding.message}" for finding in report.allowed)
    yield from _examined(report)
    yield from _in_full(report, verbose) if verbose or is_unchecked(report) else _in_brief(report)


def report_lines(report: Results, width: int | None = None, *, verbose: bool = False) -> Iterator[str]:
    """The findings and the verdict come last, where a terminal leaves them in sight."""
    for remark in (remarks := list(_remarks(report, verbose))):
        yield from wrapped(plain(remark), width, 4)
    if remarks and report.findings:
        yield ""
    for finding in report.findings:
        yield from (*finding_lines(finding, width), "")
    for line in unmet_lines(report):
        yield from wrapped(line, width)
    if report.findings:
        name = report.findings[0].name
        yield from wrapped(f"For a broken and a fixed example, run: repro-loader explain {name}", width)
    yield from wrapped(headline(report), width)
