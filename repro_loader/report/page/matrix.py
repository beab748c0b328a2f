"""The runs of one pipeline as a grid of verdicts, and the few that are worth a closer look."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from repro_loader.history.events import DeviceUse, Failure, Hang
from repro_loader.history.trace import Trace
from repro_loader.report.finding import Finding
from repro_loader.settings.perturbations import Delays, Experiment, GiveDevices, Join, MixHashSeeds, Scout
from repro_loader.settings.scenario import Scenario

_FROM_THE_WORST = ("error", "warning", "allowed", "clean", "skipped")
_MOST_FEATURED = 6


def state_of(trace: Trace) -> str:
    return min(trace.findings.values(), key=_FROM_THE_WORST.index, default="clean" if trace.completed else "skipped")


def remark_on(trace: Trace) -> str:
    """Name what the run shows, or say why it did not end."""
    if trace.findings:
        return ", ".join(trace.findings)
    if failures := trace.of(Failure):
        return failures[0].error
    return "it hung" if trace.of(Hang) else ""


def purpose_of(scenario: Scenario) -> str:
    if scenario.has(Join):
        return "several variations at once"
    # The others are in the scenario's own description.
    unnamed = [each for each in scenario.perturbations if isinstance(each, (Experiment, Scout)) and not str(each)]
    return ", ".join(each.key.replace("_", " ") for each in unnamed)


@dataclass
class Cell:
    state: str
    findings: list[str]
    runs: int


@dataclass
class Grid:
    columns: list[tuple[int, str]]  # a worker count and a start method
    rows: dict[int, list[Cell | None]]  # by rank count


def grid_of(traces: Sequence[Trace]) -> Grid:
    groups: dict[tuple[int, int, str], list[Trace]] = {}
    for trace in traces:
        groups.setdefault((trace.scenario.ranks, trace.scenario.workers, trace.scenario.start), []).append(trace)
    columns = sorted({key[1:] for key in groups}, key=lambda column: column[::-1])
    ranks = sorted({key[0] for key in groups})
    return Grid(columns, {count: [_cell(groups.get((count, *column), [])) for column in columns] for count in ranks})


def _cell(traces: list[Trace]) -> Cell | None:
    if not traces:
        return None
    names = dict.fromkeys(name for trace in traces for name in trace.findings)
    return Cell(min(map(state_of, traces), key=_FROM_THE_WORST.index), list(names), len(traces))


def run_behind(finding: Finding, traces: Sequence[Trace]) -> Trace | None:
    fitting = [trace for trace in traces if trace.scenario == finding.scenario and finding.name in trace.findings]
    # A script's loaders each have a run of this scenario, and their findings begin with the loader's name.
    return max(fitting, key=lambda trace: trace.subject.endswith(finding.witness[:1]), default=None)


def featured(traces: Sequence[Trace], behind_findings: Sequence[Trace | None]) -> list[Trace]:
    """Return the runs behind findings, and then a busy one with delays and a wide one without."""
    whole = [trace for trace in traces if trace.completed and trace.scenario.is_plain]
    delayed = [trace for trace in traces if trace.completed and trace.scenario.has(Delays)]
    undisturbed = [trace for trace in whole if not (trace.scenario.is_only_compared or trace.scenario.control)]
    undisturbed = [trace for trace in undisturbed if not trace.scenario.has(MixHashSeeds)]
    # The table of devices shows all there is to see in a run that was made for it.
    chosen = [trace for trace in behind_findings if trace and not trace.scenario.has(GiveDevices)]
    chosen = [trace for trace in chosen if trace in traces]
    if not any(trace.scenario.has(Delays) for trace in chosen):
        chosen += sorted(delayed, key=lambda trace: (-trace.scenario.readers, str(trace.scenario)))[:1]
    chosen += sorted(undisturbed, key=lambda trace: (not trace.scenario.extent.sweep, -trace.scenario.readers))[:1]
    return list(dict.fromkeys(chosen))[:_MOST_FEATURED]


def run_with_devices(traces: Sequence[Trace]) -> Trace | None:
    used = [trace for trace in traces if any(use.worker is None for use in trace.of(DeviceUse))]
    return max(used, key=lambda trace: ("wrong-pin-device" in trace.findings, trace.scenario.ranks), default=None)
