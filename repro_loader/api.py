"""The functions that users call."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.history.trace import Trace
from repro_loader.questions import comparing, showing
from repro_loader.questions.comparing import Difference
from repro_loader.questions.showing import Shown
from repro_loader.report.destination import Destination
from repro_loader.report.model import NotChecked, Report
from repro_loader.search.checking import investigate, investigate_disjoint, investigate_scenario
from repro_loader.settings.names import FAMILIES
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Delays
from repro_loader.settings.scenario import Scenario


def _given_scenario(options: dict[str, Any]) -> Scenario | None:
    scenario = options.pop("scenario", None)
    if scenario is not None and not isinstance(scenario, Scenario):
        raise UsageError(f"scenario: expected a Scenario, such as one from repro_loader.strategies, got {scenario!r}")
    return scenario


def _investigate(target: Any, options: dict[str, Any], families: Collection[str]) -> Report:
    if scenario := _given_scenario(options):
        nodes = {"nodes": scenario.nodes} if scenario.nodes_in_use > 1 else {}
        return investigate_scenario(
            target, Options.parse({**options, **nodes, "seed": scenario.seed}), families, scenario
        )
    return investigate(target, Options.parse(options), families)


def check(target: Any, **options: Any) -> Report:
    """Run every check on `target` and return the report. It does not raise for findings: see `Report.ok`.

    The target is a loader, dataset, sampler or any source of batches, a function of `env` that returns one, a generator
    function that is your own loop, or `"FILE.py:FUNCTION"`. The options are those of `repro-loader check`. With
    `scenario=`, that one scenario is checked instead of the matrix.
    """
    return _investigate(target, options, FAMILIES)


def _require(report: Report, essential: Sequence[str]) -> Report:
    __tracebackhide__ = True
    report.raise_for_errors()
    checks = [check for check in report.checks if check.name in essential]
    if all(check.status == "not-checked" for check in checks):
        raise NotChecked(f"{report.target}: {checks[0].name} was not checked: {checks[0].reason}", report)
    return report


def assert_deterministic(target: Any, **options: Any) -> Report:
    """Assert that one seed gives one output, whatever the timing, the start method and the process counts.

    Like the other assertions, it raises `CheckFailed` for an error, and `NotChecked` if there was nothing to look at.
    """
    __tracebackhide__ = True
    return _require(_investigate(target, options, ["determinism"]), ["nondeterministic"])


def assert_exclusive(target: Any, **options: Any) -> Report:
    """Assert that no two ranks, workers or threads are ever inside one marked section."""
    __tracebackhide__ = True
    return _require(_investigate(target, options, ["locks"]), ["lock-overlap", "lock-order"])


def assert_sharded(target: Any, **options: Any) -> Report:
    """Assert that in each epoch the ranks and workers together deliver the data as `coverage` says."""
    __tracebackhide__ = True
    return _require(_investigate(target, options, ["coverage"]), ["shard-overlap", "missing-samples"])


def assert_pinned(target: Any, **options: Any) -> Report:
    """Assert that each rank pins on its own device, and that no worker touches one."""
    __tracebackhide__ = True
    return _require(_investigate(target, options, ["devices"]), ["wrong-pin-device", "not-pinned"])


def assert_disjoint(train: Any, validation: Any, **options: Any) -> Report:
    """Assert that two targets have no sample in common, also when ranks that are seeded apart each make the split."""
    __tracebackhide__ = True
    return _require(investigate_disjoint(train, validation, Options.parse(options)), ["shard-overlap"])


def show(target: Any, *, step: int | None = None, sample: int | str | None = None, **options: Any) -> Shown:
    """Return the samples of an optimizer step, the steps of a sample, or with neither the whole stream in brief.

    The target may also be the path of a script. Give the `ranks` and `workers` of your own run.
    """
    return showing.show(target, showing.options_from(options), step, sample)


def save_recording(target: Any, output: str | os.PathLike[str], *, with_values: bool = False, **options: Any) -> None:
    """Store what training receives, as digests, for `diff` to compare with. `with_values` adds readable examples."""
    file = Destination("output", os.fspath(output))
    file.write(comparing.record(target, Options.parse(options)).encode(with_values=with_values))


def diff(target: Any, *, base: str | os.PathLike[str], **options: Any) -> Difference:
    """Tell whether training receives what it did at a git revision, or in the recording at this path."""
    return comparing.diff(target, base, Options.parse(options))


def record(target: Any, **options: Any) -> Trace:
    """Run one scenario and return its trace, for assertions of your own.

    `ranks`, `workers` and `start` take one value each, and default to 1, 0 and fork (spawn on macOS and Windows).
    There are no delays unless `delays` is given. A crash or a hang raises `CheckFailed`, and a scenario that does not
    apply `NotChecked`.
    """
    __tracebackhide__ = True
    given = _given_scenario(options)
    parsed = Options.parse({"delays": "off", **options})
    counts = {name: values for name in ("ranks", "workers", "start") if (values := getattr(parsed, name))}
    for name, values in counts.items():
        if len(values) > 1:
            raise UsageError(f"{name}: record runs one scenario, but got {values}")
    delays = {"off": None, "stalls": Delays("stall-worker")}.get(parsed.delays, Delays("jitter"))
    scenario = given or parsed.scenario(**{name: values[0] for name, values in counts.items()}).plus(delays)
    chosen = {"seeding": scenario.seeding, "nodes": scenario.nodes_in_use, "require": None}
    report = investigate(target, Options.parse({**parsed.given(), **chosen}), [], [scenario])
    report.raise_for_errors()
    if not report.traces[0].completed:
        raise NotChecked(f"{report.target}: {report.notes[0]}", report)
    return report.traces[0]


def fuzz(target: Any, *, examples: int | None = None, seconds: float | None = None, **options: Any) -> Report:
    """Search for a setup in which `target` fails, shrink it, and return the report.

    A keyword whose value is a Hypothesis strategy is drawn and passed to the factory; the others are options. With no
    strategy, the parameters that are annotated `int`, `bool` or `Literal` are drawn. The budget covers shrinking too.
    """
    from hypothesis.strategies import SearchStrategy

    from repro_loader.fuzzing import session

    drawn = {name: options.pop(name) for name, value in list(options.items()) if isinstance(value, SearchStrategy)}
    return session.fuzz(target, Options.parse(options), drawn, examples, seconds)


def attach(target: Any, **options: Any) -> Report:
    """Check `target` in the process group that is running now, as under `torchrun`. Call it on every rank.

    Rank 0 judges, and every rank gets its findings. The global generators are left as they were.
    """
    from repro_loader.search import attaching

    return attaching.attach(target, Options.parse(options))
