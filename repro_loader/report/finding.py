"""One finding, as data and as text. It takes at most 13 lines before they are wrapped."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from repro_loader.report.condensing import condense
from repro_loader.report.lines import plain, wrapped
from repro_loader.settings.scenario import Scenario

_LABEL_WIDTH = 13


def file_and_line(site: str) -> tuple[str, int] | None:
    return (match[1], int(match[2])) if (match := re.fullmatch(r"(.+):(\d+)(?: \(.*\))?", site)) else None


@dataclass(frozen=True)
class Finding:
    name: str
    severity: str  # "error" or "warning"
    message: str
    scenario: Scenario  # the smallest that shows it
    witness: tuple[str, ...]
    location: str  # FILE:LINE, or "" where no probe knows it
    look_at: tuple[str, ...]  # failing that, the user's functions that are likeliest to hold the fault
    fix: str
    replay: str  # a token
    replay_command: str
    regression_test: str = ""  # after `fuzz`: a test to paste

    def __str__(self) -> str:
        return "\n".join(finding_lines(self))

    def to_json(self) -> dict[str, Any]:
        lists = {"witness": list(self.witness), "look_at": list(self.look_at)}
        return {**vars(self), "scenario": self.scenario.to_json(), **lists}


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
