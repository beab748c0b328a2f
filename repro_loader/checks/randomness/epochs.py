"""A shuffle or an augmentation must not repeat in the next epoch."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from itertools import pairwise

import numpy as np

from repro_loader.checks.check import ORDER, FindingType, or_use, rule
from repro_loader.checks.compare import batch_difference, pass_difference
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Circumstance, Held, Statements, Violated, held, violations
from repro_loader.checks.randomness.draws import Use, changes_with_the_epoch, repeats, uses
from repro_loader.checks.randomness.effects import (
    MOST_SUSPECTS,
    Effect,
    beyond_the_suspects,
    effect_of,
    runs_with_draws_of_their_own,
    unknown_effect,
)
from repro_loader.history.events import EpochEnd, Fetch, Loader, PassCut, Replayed, Step
from repro_loader.history.generators import describe_generator
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, Column
from repro_loader.ledger import chance
from repro_loader.ledger.diff import begin_alike, diff, distinct
from repro_loader.ledger.identity import Identity, is_telling
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Table
from repro_loader.ledger.views import is_drawn_from
from repro_loader.settings.names import BY_COUNT
from repro_loader.settings.perturbations import Reseed
from repro_loader.wording import counted

_NAME = "repeated-epoch"
_NAMED = 8
_LONGEST_NAME = 16

_SHUFFLED_ONCE = Circumstance(
    "warning",
    condition="the data is shuffled once, when it is built",
    remark="That is harmless for evaluation; training usually wants a new order each epoch.",
)
_ENDLESS_ORDER = Circumstance(
    "warning",
    condition="an endless stream has one shuffled order for all its passes",
    remark="That is harmless only if training ends within the first pass.",
)
_FIXED_NOISE = Circumstance(
    "warning",
    condition="each sample's draws depend on its index alone, in every run",
    remark="That is right for an evaluation set and for data that the draws make, and wrong for augmentation.",
)
_BEYOND_AN_EPOCH = Circumstance(
    "warning",
    condition="a script replays its first epoch, which was too long to read to its end",
    remark="That happens only if training goes on for more than one epoch.",
)
_WITHIN_AN_EPOCH = Circumstance(
    "warning",
    condition="a script replays a short loader's first pass, and starts afresh in each epoch",
    remark="Its order and its augmentation change only with the epoch.",
)
_KEPT_IN_A_LIST = Circumstance(
    "warning",
    condition="a script reads a whole epoch first, and then trains on it several times",
    remark="That is right only if it is meant to go over the same batches again, as PPO does.",
)
_SET_EPOCH = "Call sampler.set_epoch(epoch) before each epoch, and have the shuffle's seed depend on the epoch."
_READS_AHEAD = "The next epoch is shuffled before set_epoch is called. Have the sampler count its own epochs."
_SHUFFLE_ANEW = "Shuffle in __iter__, with a seed that depends on the epoch, and iterate anew each epoch."
_EPOCH_IN_WORKERS = (
    "Persistent workers keep their copy of the dataset. Put the epoch in shared memory, or start them anew."
)
_REPLAYED = "Epoch 1 gets the very batches of epoch 0, with their order and augmentation, as from itertools.cycle."
_ITERATE_ANEW = "itertools.cycle, or a list, keeps the first pass. Iterate the loader anew for each one."


@FindingType(
    "repeated-epoch",
    meaning="A random shuffle or augmentation repeats exactly in the next epoch.",
    fix=or_use(
        "Mix the epoch into the seed. Persistent workers see a new epoch only if it is in shared memory.",
        "SeededDataset",
    ),
    circumstances=(_SHUFFLED_ONCE, _ENDLESS_ORDER, _FIXED_NOISE, _BEYOND_AN_EPOCH, _WITHIN_AN_EPOCH, _KEPT_IN_A_LIST),
    folds=("seed-ignored", *BY_COUNT),
    essential=True,
    probes=("loaders",),
)
@rule(by_loader=True)
def judge(evidence: Evidence) -> Statements:
    runs = runs_with_draws_of_their_own(evidence)
    several = [trace for trace in runs if len(trace.epochs) > 1]
    yield from _replayed_by_a_script(runs) if evidence.trains else ()
    yield from _repeated_passes(evidence, runs[0]) if evidence.trains and runs and not several else ()
    # Each of these is a nearer cause of a repeated order than the next.
    for find in (_replayed, _repeated_draws, _repeated_order) if evidence.trains else ():
        yield from (said := list(find(evidence, several)))
        if any(fact.suspects == ORDER for fact in violations(said)):
            break
    drawing = [trace for trace in several if any(_is_loadings(trace, use) for use in uses(evidence, trace, 0))]
    drawing += [trace for trace in several if _has_another_order(evidence, trace, 1)]
    reason = "nothing draws random numbers" if several else "no run had a second epoch"
    yield held(_NAME, drawing, reason, applies=not several)
    if drawing and not evidence.identity.reliable:
        yield Held(_NAME, "on the random numbers, though not on the order of the samples, which cannot be followed")


def _is_loadings(trace: Trace, use: Use) -> bool:
    """Other draws may be the model's, or the one that a DataLoader makes for its workers' seeds."""
    only_loads = trace.built.kind in ("iterable", "sampler") and not trace.of(Fetch)
    return only_loads or use.batch is not None or not use.draw.is_as_the_trainer_left_it


def _orders(evidence: Evidence, trace: Trace, epoch: int) -> tuple[Column, Column]:
    """An epoch's order is what the loop received, whenever it was drawn."""
    before, after = (Samples.of(evidence.identity, trace, number).names for number in (epoch - 1, epoch))
    return before, after


def _has_the_last_order(evidence: Evidence, trace: Trace, epoch: int) -> bool:
    return np.array_equal(*_orders(evidence, trace, epoch))


def _has_another_order(evidence: Evidence, trace: Trace, epoch: int) -> bool:
    return evidence.identity.reliable and diff(*_orders(evidence, trace, epoch)).moved


def _same_order(evidence: Evidence, runs: list[Trace], epoch: int, how: str, fix: str) -> Violated:
    message = f"Epoch {epoch} comes in the same shuffled order as epoch {epoch - 1}{how}."
    table = Table.of(runs[0], epoch, evidence.identity.view, passes=runs[0].epochs[epoch][:1])
    labels = [evidence.identity.label(table, row) for row in range(min(_NAMED, len(table)))]
    witness = [f"both begin with {', '.join(labels)}"] if all(len(label) < _LONGEST_NAME for label in labels) else []
    return Violated(_NAME, message, runs[:1], witness, fix=fix, suspects=ORDER, also=runs)


def _replayed(evidence: Evidence, runs: list[Trace]) -> Statements:
    """Find a second epoch that loads nothing, and gets the batches of a first one that was random."""
    runs = [each for each in runs if set(map(each.epoch_of, each.of(Fetch))) == {0} and each.epochs[1][0].read]
    runs = [each for each in runs if not pass_difference(each.epochs[0][0], each.epochs[1][0])]
    reseeded = runs and evidence.ask(runs[0].scenario.plus(Reseed(when="build")))
    if reseeded and batch_difference(runs[0], reseeded):
        yield dataclasses.replace(_same_order(evidence, runs, 1, "", _ITERATE_ANEW), message=_REPLAYED)


def _replayed_by_a_script(runs: list[Trace]) -> Statements:
    """A script's epochs are its loader's passes, so there a replay is no epoch, and shows in the model's inputs."""
    for trace in runs:
        if trace.of(Replayed) and (_has_shuffled_indices(trace) or any(not draw.fresh for draw in trace.draws)):
            is_a_list = all(step.time > end.time for step in trace.of(Step)[:1] for end in trace.of(EpochEnd)[:1])
            excuse = _KEPT_IN_A_LIST if is_a_list else _BEYOND_AN_EPOCH if trace.of(PassCut) else None
            excuse = excuse or (_WITHIN_AN_EPOCH if any(len(run.epochs) > 1 for run in runs) else None)
            witness = ["training goes on with its first batches, while the loader is not read"]
            yield Violated(_NAME, _REPLAYED, [trace], witness, fix=_ITERATE_ANEW, circumstance=excuse)


def _repeated_draws(evidence: Evidence, runs: list[Trace]) -> Statements:
    suspects: dict[tuple[str, bool], list[tuple[Trace, int, bool]]] = defaultdict(list)
    for trace in runs:
        for epoch in range(1, len(trace.epochs)):
            same_order = _has_the_last_order(evidence, trace, epoch)
            for generator, keyed in repeats(uses(evidence, trace, epoch - 1), uses(evidence, trace, epoch)).items():
                suspects[generator, same_order].append((trace, epoch, keyed))
    yield from beyond_the_suspects(_NAME, len(suspects))
    for (generator, same_order), sightings in list(suspects.items())[:MOST_SUSPECTS]:
        (trace, epoch, keyed), shown = sightings[0], [each[0] for each in sightings]
        effect, (kind, site) = effect_of(evidence, trace, generator), describe_generator(generator)
        shuffled = _has_shuffled_indices(trace)
        # With no rerun to be had, a shuffled order that repeats along with a rank's draws speaks for itself.
        if effect is Effect.UNKNOWN and shuffled and same_order and not trace.draws:
            effect = Effect.ORDER
        if effect in (Effect.ORDER, Effect.SELECTION) and same_order and (shuffled or effect is Effect.ORDER):
            fact = _same_order(evidence, shown, epoch, "", _SET_EPOCH if shuffled or trace.of(Fetch) else _SHUFFLE_ANEW)
            witness = [f"{kind} begins both epochs in the same state", *fact.witness]
            yield dataclasses.replace(fact, site=site, witness=witness)
        elif effect is Effect.UNKNOWN:
            yield unknown_effect(_NAME, generator)
        elif effect is Effect.CONTENT:
            # Draws that change with the epoch in another run are meant to.
            pairs = ((uses(evidence, run, 0), uses(evidence, run, 1)) for run in runs)
            is_meant_to_change = any(changes_with_the_epoch(*pair, generator) for pair in pairs)
            excuse = _FIXED_NOISE if keyed and not is_meant_to_change else None
            message = f"Epoch {epoch} gets the same random augmentation as epoch {epoch - 1}."
            witness = [f"{kind} gives {'each sample' if keyed else 'each reader'} the same numbers in both"]
            yield Violated(_NAME, message, [trace], witness, site=site, circumstance=excuse, also=shown)


def _repeated_order(evidence: Evidence, runs: list[Trace]) -> Statements:
    """An order that comes twice is a shuffled one if another epoch, another seed or other draws change it."""
    epochs = [(trace, epoch) for trace in runs for epoch in range(1, len(trace.epochs))]
    same = [each for each in epochs if _has_the_last_order(evidence, *each) and _is_beyond_chance(evidence, each[0])]
    if not same or not evidence.identity.reliable:
        return
    (trace, epoch), shown = same[0], [each[0] for each in same]
    changing = [each for each in epochs if each[0].scenario.ranks == trace.scenario.ranks]
    if any(_is_shuffled_anew(evidence, *each) for each in changing):
        ahead = any(loader.endless or not loader.stream for loader in trace.of(Loader)) or not trace.workers
        yield _same_order(evidence, shown, epoch, "", _READS_AHEAD if ahead else _EPOCH_IN_WORKERS)
        return
    identity = evidence.identity
    if identity.fields == (INDEX,) and not _has_shuffled_indices(trace):
        # The dataset may itself be shuffled. That is usual for evaluation, and only a script shows what is trained on.
        identity = dataclasses.replace(identity, fields=identity.stable)
        if trace.built.kind != "script" or not _follows_the_order(identity, trace):
            return
    # A shuffle may follow the run's seed without a generator, or have a constant seed of its own.
    others = [other for base, other in evidence.pairs(seed=evidence.options.seed) if base is trace]
    moved = [other for other in others if _is_reordered(identity, trace, other)]
    if not moved and (reseeded := evidence.ask(trace.scenario.but(epochs=1).plus(Reseed(when="build")))):
        moved = [reseeded] if _is_reordered(identity, trace, reseeded) else []
    if moved:
        if len(trace.epochs) == 2:  # An order that is drawn too early lags by one epoch, so a third would differ.
            evidence.ask(trace.scenario.but(epochs=3))
        fact = _same_order(evidence, shown, epoch, ": it is shuffled only once", _SHUFFLE_ANEW)
        yield dataclasses.replace(fact, runs=[trace, moved[0]], circumstance=_SHUFFLED_ONCE)


def _repeated_passes(evidence: Evidence, trace: Trace) -> Statements:
    """An endless stream has passes in place of epochs. Their order is a shuffled one if other draws change it."""
    samples = Samples.of(evidence.identity, trace, 0) if trace.epochs else None
    if samples is None or samples.closed or not (lengths := samples.own_passes()):
        return
    first, later = np.split(samples.shares[0], lengths[:1])
    if not begin_alike(first, later) or not _is_beyond_chance(evidence, trace):
        return
    reseeded = evidence.ask(trace.scenario.plus(Reseed(when="build")))
    shares = Samples.of(evidence.identity, reseeded, 0).shares if reseeded and reseeded.epochs else []
    if reseeded and shares and diff(first, shares[0]).moved:
        message = f"The stream goes through the same {counted(len(first), 'sample')} in one shuffled order, for ever."
        fix = "Shuffle for each pass, with a generator that is seeded once or with a seed that counts the passes."
        yield Violated(_NAME, message, [trace, reseeded], fix=fix, suspects=ORDER, circumstance=_ENDLESS_ORDER)


def _follows_the_order(by_contents: Identity, trace: Trace) -> bool:
    """In a prefix, data that is shuffled in another way cannot be told from other data."""
    samples = Samples.of(by_contents, trace, 0)
    return bool(by_contents.fields) and samples.closed and is_telling(samples.names)


def _is_shuffled_anew(evidence: Evidence, trace: Trace, epoch: int) -> bool:
    """A few shards that change places may as well keep them, so most neighbours must have been parted."""
    before, after = (set(pairwise(names.tolist())) for names in _orders(evidence, trace, epoch))
    return _has_another_order(evidence, trace, epoch) and 2 * len(before & after) < len(before)


def _is_beyond_chance(evidence: Evidence, trace: Trace) -> bool:
    samples = Samples.of(evidence.identity, trace, 0)
    return chance.is_too_rare(chance.log_chance_of_one_order(len(distinct(samples.names))))


def _is_reordered(identity: Identity, trace: Trace, other: Trace) -> bool:
    """Another split of the data has other samples. So may a prefix, whose indices then show the shuffle."""
    if not other.epochs:
        return False
    first, second = (Samples.of(identity, run, 0, listed=True) for run in (trace, other))
    change = diff(first.names, second.names)
    if first.closed and second.closed:
        return change.moved and change.surplus < first.tail
    return not begin_alike(first.names, second.names) and not is_drawn_from(trace)


def _has_shuffled_indices(trace: Trace) -> bool:
    """The last index is left out, since it may be padding."""
    indices = Table.of(trace, 0, View.FETCHED).shares[0].rows.columns.get(INDEX)
    return indices is not None and bool((indices[1:-1] < indices[:-2]).any())
