"""Find out how to run a script, from a few runs of its real loop.

The survey settles whether the script takes simulated devices, whether it starts its own ranks, how long it must go on
to reach each loader, and whether the other runs can do without its training steps.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Blind, Note, Statement
from repro_loader.checks.ranks import SINGLE_GPU
from repro_loader.history.events import (
    Failure,
    JoinedGroup,
    PassCut,
    PassOf,
    ScriptEnded,
    ScriptStopped,
    StartsRanks,
)
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger.table import Table
from repro_loader.search.planning import SCOUT_BATCHES, Matrix
from repro_loader.search.script_runs import ScriptRuns, ScriptTrace, has_equal_ranks
from repro_loader.settings.names import MISSING, OVERLAP
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Scout
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import counted

_MOST_EXTRA_PASSES = 200  # passes
# One rank stops its loop by the clock. Several must stop at the same step.
_STEPS_OF_SEVERAL_RANKS = 64
_STEPS_WITHOUT_A_LOADER = 8


@dataclass
class Survey:
    options: Options
    base: Scenario | None = None  # None if no run got to any data
    failed: list[Scenario] = field(default_factory=list)  # the runs that the checks must still judge
    statements: list[Statement] = field(default_factory=list)


def survey(runs: ScriptRuns, options: Options) -> Survey:
    found = Survey(options)
    if not (first := _first_run(runs, found)):
        return found
    scenario = first.run.scenario
    cuts = [cut.batches for trace in first.training.values() for cut in trace.of(PassCut)]
    extra_passes = max(each.extra_passes for trace in first.streams.values() for each in trace.of(PassOf))
    has_no_loader = any(not stream.has_loader for stream in first.training)
    length = _STEPS_WITHOUT_A_LOADER if has_no_loader else min(cuts, default=scenario.extent.max_batches)
    wider = _on_several_ranks(runs, found, scenario.but(extra_passes=extra_passes, max_batches=length))
    real = wider or first
    epochs = max(len(trace.epochs) for run in (first, real) for trace in (run.training or run.streams).values())
    if has_no_loader:
        steps = 0
    elif _needs_no_loop(runs, real, real.run.scenario.but(steps=1, extra_passes=extra_passes, max_batches=length)):
        steps = 1
    else:
        steps = scenario.steps or min(cuts, default=0)
    found.base = found.options.scenario(
        start=scenario.start,
        simulate=scenario.simulate,
        spawns=_starts_its_ranks(runs),
        epochs=min(epochs, scenario.epochs),
        steps=steps,
        extra_passes=extra_passes,
    )
    if has_no_loader:  # Its workers, if it has any, are not ours to count.
        found.options = dataclasses.replace(found.options, workers=found.options.workers or (0,))
    if not first.run.of(ScriptEnded) and first.streams.keys() == first.training.keys():
        found.statements.append(Note("No evaluation was seen before the script was ended; a later one is not checked."))
    if found.base.spawns:
        found.statements.append(Note("The script starts its own ranks, which here share one node and one hash seed."))
    return found


def _shapes(options: Options) -> list[Scenario]:
    return Matrix(Evidence(options), []).smallest


def _attempt(runs: ScriptRuns, scenario: Scenario) -> ScriptTrace | None:
    """Only a run shows that the script starts its own ranks. With several of ours, that run must be made again."""
    if scenario.ranks > 1 and _starts_its_ranks(runs):
        scenario = scenario.but(spawns=True)
    made = next(iter(runs.make([scenario])), None)
    if not made or scenario.spawns or scenario.ranks == 1:
        return made
    if made.run.of(StartsRanks):
        return _attempt(runs, scenario.but(spawns=True))
    if made.run.of(Failure) and not _is_distributed(made):  # Its copies may have failed before they could spawn.
        once = _attempt(runs, scenario.but(spawns=True))
        return once if once and once.run.of(StartsRanks) else made
    return made


def _first_run(runs: ScriptRuns, found: Survey) -> ScriptTrace | None:
    """Try the smallest counts, then workers, then more ranks, until the script gets to its data."""
    smallest, *others = _shapes(found.options)
    with_workers = [each for each in others if each.ranks == smallest.ranks][:1]
    with_ranks = [each for each in others if each.ranks > smallest.ranks][:1]
    for shape in (smallest, *with_workers, *with_ranks):
        scenario = shape.but(simulate=True, extra_passes=_MOST_EXTRA_PASSES).plus(Scout())
        scenario = scenario.but(max_batches=min(shape.extent.max_batches, SCOUT_BATCHES))
        if not (made := _attempt(runs, scenario.but(steps=0 if shape.ranks == 1 else _STEPS_OF_SEVERAL_RANKS))):
            return None
        counts = {each.count for each in made.run.of(StartsRanks)} - {shape.ranks}
        if counts and not any(isinstance(each, Note) for each in found.statements):
            found.options = dataclasses.replace(found.options, ranks=(count := counts.pop(),), nodes=None)
            found.statements.append(Note(f"The script always starts {counted(count, 'rank')}, so no other count ran."))
            return _first_run(runs, found)
        tried = [made]
        if any(not failure.kind for failure in made.run.of(Failure)):
            tried += filter(None, [_attempt(runs, made.run.scenario.but(simulate=False))])
        if tried[-1].run.completed and tried[-1].streams:
            found.failed = [each for each in found.failed if not runs.made[each].run.completed]
            found.failed += [each.run.scenario for each in tried[:-1]]
            if shape.ranks > smallest.ranks:
                ranks = {each.ranks for each in others if each.ranks >= shape.ranks}
                found.options = dataclasses.replace(found.options, ranks=tuple(sorted(ranks)))
            return tried[-1]
        found.failed += [each.run.scenario for each in tried]
    return None


def _on_several_ranks(runs: ScriptRuns, found: Survey, first: Scenario) -> ScriptTrace | None:
    """Return the real loop's run on the next rank count, if there is one and the script is meant for it."""
    options = found.options
    ranks = next((each.ranks for each in _shapes(options) if each.ranks > first.ranks), None)
    if ranks is None or not (made := _attempt(runs, first.but(ranks=ranks))):
        return None
    is_alone = not (options.ranks or options.nodes or _is_distributed(made))
    failures = made.run.of(Failure)
    if is_alone and first.ranks == 1 and (failures or all(map(has_equal_ranks, made.streams.values()))):
        # Copies of a single-process script would only get in each other's way.
        found.options = dataclasses.replace(options, ranks=(1,))
        reason = (
            f"the script joins no process group, and two copies of it fail ({failures[0].error})" if failures else ""
        )
        names = (OVERLAP, MISSING, "uneven-ranks", "wrong-pin-device")
        reason = f"ranks were not checked: {reason or SINGLE_GPU}"
        found.statements += [Blind(name, reason, of_ranks=True) for name in names]
        return None
    if not made.run.completed:
        found.failed.append(made.run.scenario)
        runs.runner.hung = False  # Runs with fewer steps may get through, and show why.
    return made if made.run.completed and made.streams else None


def _starts_its_ranks(runs: ScriptRuns) -> bool:
    return any(made.run.of(StartsRanks) for made in runs.made.values())


def _is_distributed(made: ScriptTrace) -> bool:
    return bool(made.run.of(JoinedGroup) or made.run.of(StartsRanks))


def _needs_no_loop(runs: ScriptRuns, real: ScriptTrace, trial: Scenario) -> bool:
    """Tell whether the script gives the same epochs when the harness reads all but the first batch of each."""
    if any(map(_leaves_early, real.training.values())):
        return False
    drained = next(iter(runs.make([trial])), None)
    runs.runner.hung = False
    if not drained or not drained.run.completed or not real.streams.keys() <= drained.streams.keys():
        return False
    if drained.run.of(ScriptStopped) and not real.run.of(ScriptStopped):
        return False
    return all(_has_the_same_epochs(trace, drained.streams[stream]) for stream, trace in real.training.items())


def _leaves_early(trace: Trace) -> bool:
    """A loop may even out its ranks by a count of steps, so what lies beyond that is none of its data."""
    is_last = len(trace.epochs) == 1 and bool(trace.of(ScriptEnded))
    return not (is_last or trace.of(PassCut) or all(each.whole for each in trace.epochs[0]))


def _has_the_same_epochs(real: Trace, drained: Trace) -> bool:
    pairs = zip(real.passes, drained.passes, strict=False)
    if len(drained.epochs) < len(real.epochs) or any(one.whole and one.read != other.read for one, other in pairs):
        return False
    # The epoch that a script gives its sampler may be worked out from its count of steps.
    return len(real.epochs) < 2 or _repeats_its_order(real) == _repeats_its_order(drained)


def _repeats_its_order(trace: Trace) -> bool:
    orders = []
    for epoch in (0, 1):
        fetched, batches = (Table.of(trace, epoch, view).shares[0].rows for view in (View.FETCHED, View.BATCHES))
        orders.append((fetched.columns[INDEX] if INDEX in fetched.columns else batches.contents()).tolist())
    return all(one == other for one, other in zip(*orders, strict=False))
