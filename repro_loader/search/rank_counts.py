"""Choose the rank counts for a script, from its launch line, its mesh and the counts that it turns down."""

from __future__ import annotations

import dataclasses

from repro_loader.checks.outcomes import Note
from repro_loader.history.events import Failure, Mesh, ScriptEnded
from repro_loader.history.trace import Trace
from repro_loader.search.script_runs import ScriptRuns
from repro_loader.settings.options import Options
from repro_loader.settings.profiles import PROFILES, USUAL_PROCESSES
from repro_loader.settings.script import Script
from repro_loader.wording import counted

_USUAL_NODE = 8  # ranks
_FEWEST_ON_TWO_AXES = 4
_MOST_NODES = 2
_TRIAL_BATCHES = 2


def _launched(script: Script) -> tuple[int, int]:
    """Return the ranks and the nodes of the launch line, as far as one machine can stand for them."""
    nodes = min(script.nodes, _MOST_NODES)
    return nodes * min(script.ranks_per_node, USUAL_PROCESSES // nodes), nodes


def wanted_after(run: Trace, script: Script) -> int | None:
    """Return the next count to try for a script that has not got to its data, if it may just need more ranks."""
    ranks, needed = run.scenario.ranks, max((mesh.needed_ranks for mesh in run.of(Mesh)), default=0)
    if needed > ranks:
        return needed if needed <= USUAL_PROCESSES else None
    if not _is_refused(run) and not run.of(ScriptEnded):
        return None
    return min(
        (count for count in (_FEWEST_ON_TWO_AXES, _USUAL_NODE, _launched(script)[0]) if count > ranks), default=None
    )


def _is_refused(run: Trace) -> bool:
    return bool(failures := run.of(Failure)) and all(each.kind in ("refusal", "skip", "no-memory") for each in failures)


def settle(runs: ScriptRuns, options: Options, first: Trace, widest: Trace) -> tuple[Options, list[Note]]:
    """`first` and `widest` have got through. The profile's counts stay unless the script says something of its own."""
    script, fewest, meshes = runs.script, first.scenario.ranks, widest.of(Mesh)
    launched, nodes = _launched(script)
    if not meshes and launched <= 1 and fewest < _FEWEST_ON_TWO_AXES:
        return options, []
    wanted = {launched, *(() if meshes else (count for count in PROFILES[options.profile].ranks if count % nodes == 0))}
    wanted.add(2 * fewest if fewest == 1 else 0)
    # Each axis must be longer than 1 in some run.
    if any(len(mesh.shape) > 1 for mesh in meshes) and not 1 < widest.layout.data_ranks < widest.scenario.ranks:
        wanted.add(2 * widest.scenario.ranks)
    counts, notes = {fewest, widest.scenario.ranks}, []
    trial = first.scenario.but(stops_if_large=False, epochs=1, steps=1, extra_passes=0, max_batches=_TRIAL_BATCHES)
    for made in runs.make(
        trial.but(ranks=count) for count in sorted(wanted - counts) if fewest < count <= USUAL_PROCESSES
    ):
        if _is_refused(made.run):
            notes.append(
                Note(f"Not run with {counted(made.run.scenario.ranks, 'rank')}: {made.run.of(Failure)[0].error}")
            )
        else:
            counts.add(made.run.scenario.ranks)
    if launched < script.ranks_per_node * script.nodes:
        notes.append(Note(f"Of the launch line's {script.ranks_per_node * script.nodes} ranks, {launched} were tried."))
    return dataclasses.replace(
        options, ranks=tuple(sorted(counts)), nodes=options.nodes or (nodes if nodes > 1 else None)
    ), notes
