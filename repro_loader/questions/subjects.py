"""A target or a script, run as its user would run it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from repro_loader.checks.outcomes import Blind
from repro_loader.errors import ReproLoaderError, UsageError
from repro_loader.history.events import Failure, Hang, OwnWorkers
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Progress, Runner
from repro_loader.launch.targets.job import name_of
from repro_loader.search.planning import failure_after_our_set_epoch
from repro_loader.search.script_runs import ScriptRuns
from repro_loader.search.surveying import survey
from repro_loader.settings.options import Options
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.script import Script

Streams = dict[str, Trace]  # those that train, by name


class CannotTell(ReproLoaderError):
    """No run could answer the question."""


def as_target(target: Any) -> Any:
    """A path alone is a script, whereas a target's name has a function too."""
    is_a_path = isinstance(target, os.PathLike) or (isinstance(target, str) and target.endswith(".py"))
    return Script(os.fspath(target)) if is_a_path else target


def title_of(target: Any) -> str:
    return target.path if isinstance(target, Script) else name_of(target)


def why_it_failed(trace: Trace) -> str:
    if failures := trace.of(Failure):
        return f"{failures[0].error} (at {failures[0].site})" if failures[0].site else failures[0].error
    return "it hung" if trace.of(Hang) else "it delivered no batch"


class Subject(ExitStack):
    def __init__(
        self,
        target: Any,
        options: Options,
        progress: Progress | None = None,
        files: dict[str, bytes | None] | None = None,
        *,
        prefers_hollow: bool = False,
    ) -> None:
        super().__init__()
        self.target, self.options = as_target(target), options
        is_missing = isinstance(self.target, Script) and not (self.target.is_module or os.path.isfile(self.target.path))
        if is_missing and not files:
            raise UsageError(f"there is no script {self.target.path!r}")
        self.base, self.scouts = options.scenario(), list[Trace]()
        self.ranks = options.ranks or (options.fewest_ranks, 2 * options.fewest_ranks)
        self._script: ScriptRuns | None = None
        with ExitStack() as unless_it_fails:
            self._runner = unless_it_fails.enter_context(Runner(self.target, options, progress, files=files))
            if isinstance(self.target, Script):
                self._survey(["hollow", "auto"] if prefers_hollow and options.model == "auto" else [options.model])
            self.enter_context(unless_it_fails.pop_all())

    def _survey(self, models: list[str]) -> None:
        for model in models:
            self._script, self._runner.hung = ScriptRuns(self._runner), False
            found = survey(self._script, dataclasses.replace(self.options, model=model))
            if found.base:
                self.base, self.ranks = found.base.but(steps=0), found.options.ranks or self.ranks
                self.scouts = [trace for made in self._script.made.values() for trace in made.training.values()]
                return
        assert self._script
        reasons = [each.reason for each in found.statements if isinstance(each, Blind)]
        reasons += [why_it_failed(self._script.made[each].run) for each in found.failed]
        raise CannotTell(f"{title_of(self.target)} did not get through a step: {next(iter(reasons), 'it was ended')}")

    @property
    def is_script(self) -> bool:
        return self._script is not None

    @property
    def own_workers(self) -> int:
        return next((event.count for trace in self.scouts for event in trace.of(OwnWorkers)), 0)

    def attempt(self, scenarios: Iterable[Scenario]) -> list[Streams | str]:
        """Return for each scenario what it delivered, or why it did not."""
        scenarios = list(scenarios)
        if self._script:
            made = {each.run.scenario: each for each in self._script.make(scenarios)}
            runs = {
                key: (each.run, {s.name: trace for s, trace in each.training.items()}) for key, each in made.items()
            }
        else:
            traces = {each.scenario: self._rescued(each) for each in self._runner.run(scenarios)}
            runs = {key: (trace, {"": trace}) for key, trace in traces.items()}
        return [_outcome(*runs[each]) if each in runs else "the runs were ended" for each in scenarios]

    def _rescued(self, trace: Trace) -> Trace:
        """A target may have failed only for lack of CUDA, or because of our call of `set_epoch`."""
        others = [trace.scenario.but(simulate=True)] if any(not each.kind for each in trace.of(Failure)) else []
        others += [trace.scenario.but(spares_dataset=True)] if failure_after_our_set_epoch(trace) else []
        return next((each for each in self._runner.run(others) if each.completed), trace)

    def run(self, scenario: Scenario) -> Streams:
        if isinstance(outcome := self.attempt([scenario])[0], str):
            raise CannotTell(f"{title_of(self.target)} did not run with {scenario}: {outcome}")
        return outcome


def _outcome(run: Trace, streams: Streams) -> Streams | str:
    delivering = {name: trace for name, trace in streams.items() if trace.has_batches}
    return delivering if run.completed and delivering else why_it_failed(run)
