"""What the command shows: progress on standard error, the report on standard output."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from repro_loader.investigation import Progress
from repro_loader.report.model import Report
from repro_loader.scenario.scenario import Scenario

_STYLES = {
    r"^(error \S+|FAILED)": "bold red",
    r"^(warning \S+|NOT CHECKED)": "bold yellow",
    r"^ok": "bold green",
    r"^(note:|not checked:|  replay .*)": "dim",
}


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show a bar on a terminal, and nothing in a pipe."""
    console = Console(stderr=True)
    label = bars.TextColumn("{task.description}", markup=False)
    parts = (bars.SpinnerColumn(), bars.BarColumn(20), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), label)
    with bars.Progress(*parts, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task("starting", total=None)

        def update(done: int, known: int, scenario: Scenario) -> None:
            # One more than is known, since a finished bar would stop its clock.
            display.update(task, completed=done, total=max(known, done + 1), description=str(scenario))

        yield update


def show_report(report: Report) -> None:
    console = Console(soft_wrap=True)
    for line in map(Text, str(report).splitlines()):
        for pattern, style in _STYLES.items():
            line.highlight_regex(pattern, style)
        console.print(line)
