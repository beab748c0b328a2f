"""Make each run of a script once, and show it to the checks as a run of any one of its streams."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from repro_loader.history.passes import View
from repro_loader.history.streams import TRAIN, Stream, Streams
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Runner
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.script import Script


@dataclass
class ScriptTrace:
    run: Trace  # what concerns no stream
    streams: dict[Stream, Trace]

    @property
    def training(self) -> dict[Stream, Trace]:
        return {stream: trace for stream, trace in self.streams.items() if stream.role == TRAIN}


class ScriptRuns:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.streams = runner, Streams()
        self.script: Script = runner.target
        self.made: dict[Scenario, ScriptTrace] = {}

    def make(self, scenarios: Iterable[Scenario]) -> list[ScriptTrace]:
        scenarios = list(scenarios)
        for trace in self.runner.run(scenario for scenario in scenarios if scenario not in self.made):
            self.made[trace.scenario] = ScriptTrace(trace, self.streams.split(trace))
        return [self.made[scenario] for scenario in scenarios if scenario in self.made]


@dataclass
class RunsOfStream:
    runs: ScriptRuns
    stream: Stream | None
    leads: bool  # it answers for the runs that failed, whether or not they got to it

    @property
    def hung(self) -> bool:
        return self.runs.runner.hung

    @property
    def unstarted(self) -> list[Scenario]:
        return self.runs.runner.unstarted

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        return list(filter(None, map(self.view, self.runs.make(scenarios))))

    def view(self, made: ScriptTrace) -> Trace | None:
        trace = made.streams.get(self.stream) if self.stream else None
        if self.leads and not (trace and trace.completed):
            return trace or made.run
        if trace is None or not trace.completed or self.stream is None:
            return None
        if self.stream.role != TRAIN and not self.stream.has_loader:
            return trace
        # Evaluation may be left to one rank, or repeated by each. The runs on one rank then show all there is to see.
        is_shared_out = all(each.read for each in trace.epochs[0]) and not has_equal_ranks(trace)
        return trace if self.stream.role == TRAIN or trace.scenario.ranks == 1 or is_shared_out else None


def has_equal_ranks(trace: Trace) -> bool:
    shares = (each.shares.get(View.BATCHES) for each in trace.epochs[0])
    return len({share.rows.contents().tobytes() if share else b"" for share in shares}) == 1
