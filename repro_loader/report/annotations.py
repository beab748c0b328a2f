"""Findings as GitHub Actions shows them, on their lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from repro_loader.report.finding import Finding, file_and_line
from repro_loader.report.lines import plain


def are_annotations_wanted() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _escaped(text: str, marks: str = "%\r\n") -> str:
    return re.sub(f"[{marks}]", lambda match: f"%{ord(match[0]):02X}", text)


def annotations_of(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        properties = {"title": f"repro-loader: {finding.name}"}
        if place := file_and_line(finding.location or next(iter(finding.look_at), "")):
            file = os.path.relpath(place[0], os.environ.get("GITHUB_WORKSPACE") or os.getcwd())
            properties = {"file": file.replace(os.sep, "/"), "line": str(place[1]), **properties}
        listed = ",".join(f"{name}={_escaped(plain(value), '%:,')}" for name, value in properties.items())
        message = "\n".join(map(plain, [finding.message, f"Seen with {finding.scenario}.", finding.fix]))
        lines.append(f"::{finding.severity} {listed}::{_escaped(message)}")
    return lines
