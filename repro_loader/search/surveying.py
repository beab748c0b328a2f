"""Find out how to run a script, from a few runs of its real loop.

The survey settles whether the script takes simulated devices, whether its model is hollow, which rank counts it takes
and whether it starts them itself, how long it must go on to reach each loader, and whether the other runs can do
without its training steps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Aside, Blind, Note, Statement
from repro_loader.checks.ranks import SINGLE_GPU
from repro_loader.checks.simulation import fails_alike
from repro_loader.history.events import (
    AskedForRank,
    Failure,
    JoinedGroup,
    LargeModel,
    PassCut,
    PassOf,
    Replayed,
    ScriptEnded,
    ScriptStopped,
    StartsRanks,
)
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger.table import Table
from repro_loader.search import model_choice, rank_counts
from repro_loader.search.planning import SCOUT_BATCHES, Matrix
from repro_loader.search.script_runs import ScriptRuns, ScriptTrace, has_equal_ranks
from repro_loader.settings.names import FAMILY_OF, MISSING, OVERLAP
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Scout
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import counted

_MOST_EXTRA_PASSES = 1000
# One rank stops its loop by the clock. Several must stop at the same step.
_STEPS_OF_SEVERAL_RANKS = 64
_STEPS_WITHOUT_A_LOADER = 8


@dataclass
class Survey:
    options: Options
    base: Scenario | None = None  # None if no run got to any data
    failed: list[Scenario] = field(default_factory=list)  # the runs that the checks must still judge
    statements: list[Statement] = field(default_factory=list)
    chooses_ranks: bool = False  # the user has given no counts
    hollow: int = 0  # as in a scenario


def survey(runs: ScriptRuns, options: Options) -> Survey:
    found = Survey(options, chooses_ranks=not options.ranks, hollow=int(options.model == "hollow"))
    if not (first := _first_run(runs, found)) or not (first := _with_a_fitting_model(runs, found, first)):
        return found
    scenario = first.run.scenario.but(stops_if_large=False)
    found.statements += model_choice.remarks(first)
    cuts = [cut.batches for trace in first.training.values() for cut in trace.of(PassCut)]
    extra_passes = _passes_to_wait(first)
    has_no_loader = any(not stream.has_loader for stream in first.training)
    length = _STEPS_WITHOUT_A_LOADER if has_no_loader else min(cuts, default=scenario.extent.max_batches)
    wider = _on_several_ranks(runs, found, scenario.but(extra_passes=extra_passes, max_batches=length))
    real = wider or first
    if found.chooses_ranks and not _starts_its_ranks(runs):
        found.options, notes = rank_counts.settle(runs, found.options, first.run, real.run)
        found.statements += notes
    epochs = max(len(trace.epochs) for run in (first, real) for trace in (run.training or run.streams).values())
    if has_no_loader:
        steps = 0
    elif _needs_no_loop(
        runs, real, real.run.scenario.but(stops_if_large=False, steps=1, extra_passes=extra_passes, max_batches=length)
    ):
        steps = 1
    else:
        steps = scenario.steps or min(cuts, default=0)
    found.base = found.options.scenario(
        start=scenario.start,
        simulate=scenario.simulate,
        hollow=scenario.hollow,
        spawns=_starts_its_ranks(runs),
        epochs=min(epochs, scenario.epochs),
        steps=steps,
        extra_passes=extra_passes,
    )
    if has_no_loader:  # Its workers, if it has any, are not ours to count.
        found.options = dataclasses.replace(found.options, workers=found.options.workers or (0,))
    if not first.run.of(ScriptEnded):
        unseen = "No evaluation was seen before the script was ended; a later one is not checked."
        later = "The script was ended before its own end; a loader that it first uses later is not checked."
        found.statements.append(Note(unseen if first.streams.keys() == first.training.keys() else later))
    if found.base.spawns:
        found.statements.append(Note("The script starts its own ranks, which here share one node and one hash seed."))
    return found


def _passes_to_wait(first: ScriptTrace) -> int:
    """Return how many passes beyond its epochs a run needs to reach each loader, even a run of one epoch."""
    passes = [trace.of(PassOf) for trace in first.streams.values()]
    training = min((each.time for trace in first.training.values() for each in trace.of(PassOf)), default=0)
    early = sum(each.time < training for own in passes for each in own[first.run.scenario.ranks :])
    return early + max(each.extra_passes for own in passes for each in own)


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
    shapes = [smallest, *[each for each in others if each.ranks == smallest.ranks][:1]]
    shapes += [each for each in others if each.ranks > smallest.ranks][:1]
    for shape in shapes:
        scenario = shape.but(simulate=True, extra_passes=_MOST_EXTRA_PASSES).plus(Scout())
        scenario = scenario.but(max_batches=min(shape.extent.max_batches, SCOUT_BATCHES))
        tried = list(_tries(runs, found, scenario.but(steps=0 if shape.ranks == 1 else _STEPS_OF_SEVERAL_RANKS)))
        if not tried:
            return None
        counts = {each.count for each in tried[0].run.of(StartsRanks)} - {shape.ranks}
        if counts and not any(isinstance(each, Note) for each in found.statements):
            found.options = dataclasses.replace(found.options, ranks=(count := counts.pop(),), nodes=None)
            found.statements.append(Note(f"The script always starts {counted(count, 'rank')}, so no other count ran."))
            return _first_run(runs, found)
        if tried[-1].run.completed and tried[-1].streams:
            found.failed = [each for each in found.failed if not runs.made[each].run.completed]
            found.failed += [each.run.scenario for each in tried[:-1]]
            if shape.ranks > smallest.ranks:
                ranks = {each.ranks for each in (shape, *others) if each.ranks >= shape.ranks}
                found.options = dataclasses.replace(found.options, ranks=tuple(sorted(ranks)))
            return tried[-1]
        found.failed += [each.run.scenario for each in tried]
        if (
            shape is shapes[-1]
            and found.chooses_ranks
            and (more := rank_counts.wanted_after(tried[0].run, runs.script))
        ):
            shapes.append(smallest.but(ranks=more))
    return None


def _tries(runs: ScriptRuns, found: Survey, scenario: Scenario) -> Iterator[ScriptTrace]:
    """Yield runs of one shape, each without another of the stand-ins, until one does not fail for an unknown reason."""
    may_choose = found.options.model == "auto"
    made = _attempt(runs, scenario.but(hollow=found.hollow, stops_if_large=may_choose and not found.hollow))
    if made and made.run.of(LargeModel):
        found.hollow = 1
        made = _attempt(runs, scenario.but(hollow=1))
    if not made:
        return
    yield made
    failed = made.run.scenario
    unexplained = [failure for failure in made.run.of(Failure) if not failure.kind]
    if not unexplained or (failed.hollow and unexplained[0].is_apart_from_devices):
        return
    if failed.hollow and any(fails_alike(made.run, runs.made[each].run) for each in found.failed):
        return  # Smaller counts have been through the same tries.
    for other in (failed.but(simulate=False), *([failed.but(hollow=0)] if failed.hollow and may_choose else [])):
        if again := _attempt(runs, other):
            yield again
            if again.run.completed and again.streams:
                return


def _with_a_fitting_model(runs: ScriptRuns, found: Survey, first: ScriptTrace) -> ScriptTrace | None:
    """Return the first run, or one with the real model if the data depends on what that computes."""
    if not first.run.scenario.hollow or not model_choice.data_depends_on_it(runs, first):
        return first
    real = _attempt(runs, first.run.scenario.but(hollow=0)) if found.options.model == "auto" else None
    if real and real.run.completed and real.streams:
        found.statements.append(Aside("The script's data depends on what its model computes."))
        return real
    why = next((failure.error for failure in real.run.of(Failure)), "it did not end") if real else "--model=hollow"
    reason = f"the data depends on what the model computes, and the real one cannot be used: {why}"
    found.statements += [Blind(name, reason) for name in FAMILY_OF]
    return None


def _on_several_ranks(runs: ScriptRuns, found: Survey, first: Scenario) -> ScriptTrace | None:
    """Return the real loop's run on the next rank count, if there is one and the script is meant for it."""
    options = found.options
    ranks = next((each.ranks for each in _shapes(options) if each.ranks > first.ranks), None)
    if ranks is None or not (made := _attempt(runs, first.but(ranks=ranks))):
        return None
    is_alone = not (options.ranks or options.nodes or _is_distributed(made) or runs.script.ranks_per_node > 1)
    failures = made.run.of(Failure)
    # Copies that never ask which they are can differ only by chance, or through the files that they share.
    are_copies = not made.run.of(AskedForRank) or all(map(has_equal_ranks, made.streams.values()))
    if is_alone and first.ranks == 1 and (failures or are_copies):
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
    if any(_leaves_early(trace) or trace.of(Replayed) for trace in real.training.values()):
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
