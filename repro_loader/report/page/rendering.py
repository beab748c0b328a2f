"""Fill the templates. Every value is escaped, and the page's own policy forbids scripts and requests as well."""

from __future__ import annotations

import base64
import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.registry import FINDINGS
from repro_loader.history.trace import Trace
from repro_loader.ledger.classes import declared_and_observed
from repro_loader.report import text
from repro_loader.report.lines import plain
from repro_loader.report.page import devices, matrix
from repro_loader.report.page.coverage_map import coverage_of
from repro_loader.report.page.order import order_of
from repro_loader.report.page.timeline import timeline_of
from repro_loader.report.results import Results
from repro_loader.settings.options import Options
from repro_loader.wording import counted

_STATES = {"FAILED": "error", "NOT CHECKED": "not checked"}


@dataclass
class Part:
    """One pipeline on a page that has several."""

    title: str
    state: str  # "error", "warning", "passed" or "not checked"
    tests: Sequence[str]
    findings: Sequence[str]
    remark: str
    body: str  # from `body_of`


def page_of(report: Results) -> str:
    state = _STATES.get(text.outcome(report), "warning" if report.findings else "passed")
    body = _body(report, prefix="", level=2)
    return _render("page.html", title=report.target, state=state, totals=text.totals(report), body=body)


def body_of(report: Results) -> str:
    return _body(report, prefix=f"p{secrets.token_hex(4)}-", level=3)


def page_of_parts(totals: str, parts: Sequence[Part]) -> str:
    """The worst part must come first."""
    state = parts[0].state if parts else "not checked"
    return _render("page.html", title="pytest run", state=state, totals=totals, parts=parts)


def page_of_answer(answer: Any) -> str:
    """The answer is that of `show` or of `diff`."""
    body = _render("answer.html", answer=answer)
    state = "passed" if answer.ok else "error"
    return _render("page.html", title=answer.target, state=state, totals=answer.headline, body=body)


def _body(report: Results, prefix: str, level: int) -> str:
    findings = [(each, matrix.run_behind(each, report.traces)) for each in (*report.findings, *report.allowed)]
    by_subject: dict[str, list[Trace]] = {}
    for trace in report.traces:
        by_subject.setdefault(trace.subject, []).append(trace)
    if len(by_subject) > 1 and not any(trace.findings for trace in by_subject.get("", ())):
        by_subject.pop("", None)  # a script's runs that got to no loader
    subjects = [
        _subject(name, traces, report.seed, [run for _, run in findings]) for name, traces in by_subject.items()
    ]
    featured = [run["trace"] for subject in subjects for run in subject["featured"]]
    anchors = {trace: f"{prefix}run-{number}" for number, trace in enumerate(featured, 1)}
    return _render(
        "report.html", report=report, findings=findings, subjects=subjects, anchors=anchors, prefix=prefix, level=level
    )


def _subject(name: str, traces: list[Trace], seed: int, behind_findings: list[Trace | None]) -> dict[str, Any]:
    evidence = Evidence(Options(seed=seed), traces)
    featured = [
        {
            "trace": trace,
            "timeline": timeline_of(trace),
            "coverage": coverage_of(evidence, trace),
            "order": order_of(evidence, trace) if "weak-shuffle" in trace.findings else None,
            "shares": declared_and_observed(trace),
        }
        for trace in matrix.featured(traces, behind_findings)
    ]
    grid, with_devices = matrix.grid_of(traces), matrix.run_with_devices(traces)
    return {"name": name, "traces": traces, "grid": grid, "featured": featured, "with_devices": with_devices}


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("repro_loader.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    helpers = (
        counted,
        matrix.state_of,
        matrix.remark_on,
        matrix.purpose_of,
        devices.device_rows,
        devices.are_simulated,
    )
    environment.globals.update({helper.__name__: helper for helper in helpers}, catalog=FINDINGS)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["percent"] = lambda value: f"{round(value, 2):g}%"
    return environment
