"""Tell a pipeline for one GPU from one that forgets to share out its data."""

from __future__ import annotations

from repro_loader.checks.compare import baseline_repeats, pass_difference
from repro_loader.checks.evidence import Evidence
from repro_loader.history.events import DataParallel
from repro_loader.history.passes import Pass

_HALVED = 1.4  # An epoch or a batch that is divided among ranks shrinks by a factor of two at least.
SINGLE_GPU = (
    "every rank delivers all the data, as a single-GPU pipeline would; "
    "if it is meant for several ranks, pass ranks= (--ranks 1,2)"
)


def ignores_ranks(evidence: Evidence) -> bool:
    """Tell whether nobody asked for several ranks, and each of them behaves just as a single one does."""
    evidence, options = evidence.whole, evidence.options
    if options.ranks or options.virtual_ranks or options.nodes or not evidence.plain:
        return False
    if evidence.showing(DataParallel) or evidence.baseline.is_distributed or not evidence.baseline.epochs:
        return False
    baseline = evidence.baseline
    runs = [each for each in evidence.comparable if each.is_distributed and each.epochs and evidence.owes_proof(each)]
    runs = [
        each for each in runs if each.scenario.workers == runs[0].scenario.workers and not each.scenario.perturbations
    ]
    if not runs or any(
        _HALVED * each.volume < baseline.epochs[0][0].volume for trace in runs for each in trace.epochs[0]
    ):
        return False
    # Workers may change a stream's order, and only then is one rank with as many of them needed.
    is_alike = not pass_difference(baseline.epochs[0][0], runs[0].epochs[0][0])
    alone = baseline if is_alike else evidence.ask(runs[0].scenario.but(ranks=baseline.scenario.ranks))
    if not alone or not alone.epochs:
        return False
    passes = [(alone.epochs[0][0], each) for trace in runs for each in trace.epochs[0]]
    # Ranks that are seeded apart differ by our doing.
    compared = [pair for pair in passes if baseline.scenario.seeding == "same" or pair[1].rank == 0]
    if not any(pass_difference(*pair) for pair in compared):
        return all(_have_one_shape(*pair) for pair in passes)
    # Contents prove nothing where they differ between any two runs, or where draws make them.
    has_no_names = not evidence.identity.reliable and not evidence.units.cutting
    return all(_have_one_shape(*pair) for pair in passes) and (has_no_names or baseline_repeats(evidence) is False)


def _have_one_shape(one: Pass, other: Pass) -> bool:
    """Tell whether two passes have as many batches, of about as many values. Padding makes those vary."""
    volumes = sorted(each.volume / max(1, each.read) for each in (one, other))
    return one.steps == other.steps and one.declared == other.declared and volumes[1] < _HALVED * max(1, volumes[0])
