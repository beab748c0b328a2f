"""The report that users get, and the exceptions that carry it."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import Any

from repro_loader.errors import ReproLoaderError
from repro_loader.history.events import Devices
from repro_loader.history.trace import Trace
from repro_loader.report import text
from repro_loader.report.results import Results

FORMAT = 1


def framed(page: str) -> str:
    """A notebook shows this. The frame keeps the page's styles from the notebook's."""
    size = "width: 100%; height: 40em; border: 0; resize: vertical"
    return f'<iframe title="repro-loader report" style="{size}" srcdoc="{html.escape(page)}"></iframe>'


@dataclass(repr=False)
class Report(Results):
    def raise_for_errors(self) -> None:
        """Raise `CheckFailed`, an `AssertionError` that carries this report, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise CheckFailed(
                "\n\n".join([text.headline(self), *map(str, self.findings), *text.unmet_lines(self)]), self
            )

    def __repr__(self) -> str:
        return "\n".join(text.report_lines(self))

    def _repr_html_(self) -> str:
        return framed(self.to_html())

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        return {
            "format": FORMAT,
            "ok": self.ok,
            "target": self.target,
            "seed": self.seed,
            "findings": [finding.to_json() for finding in self.findings],
            "allowed": [finding.to_json() for finding in self.allowed],
            "checks": [dict(vars(check)) for check in self.checks],
            "unmet": self.unmet,
            "obstacle": self.obstacle,
            "notes": self.notes,
            "runs": list(map(_run_json, self.traces)),
        }

    def to_html(self) -> str:
        """Return the page that `--html` writes."""
        from repro_loader.report.page.rendering import page_of  # Jinja and NumPy are slow to import

        return page_of(self)


def _run_json(trace: Trace) -> dict[str, Any]:
    """Counts and the start method are those observed, which differ where the target ignores them."""
    observed = {"workers": trace.workers, "start": trace.start}
    if devices := trace.of(Devices):
        observed["devices"] = "simulated" if devices[0].simulated else "real"
    return {
        **trace.scenario.to_json(),
        **{name: value for name, value in observed.items() if value is not None},
        "completed": trace.completed,
        "findings": list(trace.findings),
        "seconds": round(trace.seconds, 3),
    }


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
