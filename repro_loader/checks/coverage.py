"""Each epoch, the ranks and workers together must deliver the data as the coverage policy says.

The baseline shows what the data is, and in which way the pipeline goes through it:

- In whole passes. Each run's epoch is then held against the baseline's, and the policy is an allowance on their diff.
- By drawing, with replacement or another subset each time. Any samples may then come, but readers must not be copies.
- In whole passes with many repeats, as where each bucket is padded. Any repeats may then come, but every sample is due.
- Without end, or beyond what was read. Only the first pass, or what was read of it, can then be judged.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repro_loader.checks import random_batches, source, tokens
from repro_loader.checks.check import (
    ORDER,
    Check,
    Circumstance,
    Fact,
    FindingType,
    Note,
    Passed,
    Statements,
    Unchecked,
    or_use,
)
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.shapes import Shapes
from repro_loader.samples import chance
from repro_loader.samples.diff import Diff, Tally, among, diff, distinct, repeats_in, until_repeat
from repro_loader.samples.identity import FEWEST_IDS, Identity, is_telling
from repro_loader.samples.table import Reader, Table
from repro_loader.samples.views import is_drawn_from
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import DataParallel, Loader, ProbeFailed
from repro_loader.trace.rows import INDEX, Column, concatenated
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed

OVERLAP, MISSING = NAMES = ("shard-overlap", "missing-samples")
SINGLE_GPU = (
    "every rank delivers all the data, as a single-GPU pipeline would; "
    "if it is meant for several ranks, pass ranks= (--ranks 1,2)"
)
SAME_TAIL = Circumstance(
    "warning",
    condition="a shuffled pipeline drops the same tail in every epoch",
    remark="Shuffle before cutting the tail off.",
)
TAILS_OF_PARTS = Circumstance(
    "warning",
    condition="several readers leave out less than one global batch here and there, as at the end of each file",
    remark="Each gap is less than one global batch, as when the end of each file is dropped to keep ranks in step.",
)
FEW_IN_COMMON = Circumstance(
    "warning",
    condition="under 5% of a script's validation samples equal training samples",
    remark="So few may be samples that the data itself holds twice.",
)

_UNREAD = "only a prefix of each epoch was read; raise max_batches= to read it all"
_DRAWN = 'the samples are drawn at random, so none is due; coverage="any" accepts that'
_OTHER_SAMPLES = "with more ranks or workers come other samples than in the smallest scenario"
_JUDGED_AS_ANY = "The smallest scenario repeats samples or takes a subset, so coverage was judged as `any`."
_OVERSAMPLED = (
    "The smallest scenario delivers every sample and repeats some, so repeats were allowed and gaps were not."
)
_EPOCHS_TO_RULE_OUT_CHANCE = 6
_COMPARED_FOR_COPIES = 64  # samples at the start of each reader's share
_MOST_PASSES = 8  # that are looked at to tell a cycle from replacement
# A stream's reader with a smaller share begins its second pass early, so this share of a first pass may repeat.
_UNEQUAL_SHARES = 0.1
_FEWEST_STEPS_IN_A_PART = 8  # Gaps that come more often are a wrong stride.
_WITNESSES, _NAMED = 3, 8


@dataclass
class Epoch:
    """One epoch of one run, with its samples named. If names are not reliable, all samples have the same one."""

    identity: Identity
    trace: Trace
    number: int

    @cached_property
    def table(self) -> Table:
        return self.identity.table(self.trace, self.number)

    @cached_property
    def names(self) -> Column:
        return self.identity.names(self.table) if self.identity.reliable else np.zeros(len(self.table), np.uint8)

    @cached_property
    def shares(self) -> list[Column]:
        """The names that each reader delivered."""
        return [self.names[rows] for rows in self.table.by_reader().values() if len(rows)]

    @cached_property
    def own_repeats(self) -> int:
        return sum(map(repeats_in, self.shares))

    @cached_property
    def due(self) -> Column:
        """For a baseline, what any run must deliver. Only what one reader repeats can be equal samples in the data."""
        return distinct(self.names) if self.identity.is_exact or not self.own_repeats else self.names

    @cached_property
    def dataset_size(self) -> int | None:
        """For a baseline, the length of the dataset, unless it keeps to a part or each rank has one of its own."""
        loaders = self.table.loaders
        if self.identity.fields != (INDEX,) or not loaders or loaders[0].size is None:
            return None
        if self.trace.is_distributed and any(each.size != sum(each.parts) for each in loaders):
            return None
        return loaders[0].size if loaders[0].size - len(self.names) < self.table.tail else None

    @cached_property
    def pass_length(self) -> int | None:
        """For a baseline that goes through its data again and again, how many samples that is."""
        if not self.identity.reliable or self.own_repeats < self.table.tail:
            return None
        log_chance = 0.0
        for share in self.shares:
            population = len(distinct(share))
            for _ in range(_MOST_PASSES):
                length = until_repeat(share[: population + 1])
                if length < len(share) and length <= population - min(self.table.tail, population / 2):
                    break
                log_chance, share = log_chance + chance.log_chance_of_no_repeat(length, population), share[length:]
        return len(distinct(self.names)) if chance.is_too_rare(log_chance) else None

    def label(self, name: int) -> str:
        if self.identity.fields == (INDEX,):
            return str(name)
        rows = np.flatnonzero(self.names == name).tolist()
        readable = [row for row in rows[:_NAMED] if row in self.table.rows.shown] or rows
        return self.identity.label(self.table, readable[0]) if readable else str(name)

    def never_delivered(self, lost: Column) -> list[str]:
        """For a baseline, name a few of its samples. Digests have no order of their own, so they come in its order."""
        first = lost if self.identity.is_exact else self.names[among(self.names, lost)]
        named = list(dict.fromkeys(first[: _NAMED**2].tolist()))[:_NAMED]
        more = f" and {len(lost) - len(named)} more" if len(lost) > len(named) else ""
        return [f"never delivered: {', '.join(map(self.label, named))}{more}"] if named else []

    def holders(self, repeated: Column) -> list[str]:
        """Say who delivered a few of the samples, the earliest first."""
        earliest = self.names[among(self.names, repeated)][: _WITNESSES * _NAMED].tolist()
        return [
            f"sample {self.label(name)} came from {listed(map(self.table.origin, self._deliveries(name)), 3)}"
            for name in list(dict.fromkeys(earliest))[:_WITNESSES]
        ]

    def _deliveries(self, name: int) -> list[int]:
        """In an endless stream every reader repeats itself, which says nothing, so several readers count once each."""
        rows = [own[self.names[own] == name] for own in self.table.by_reader().values()]
        held = [each for each in rows if len(each)]
        chosen = held[0] if len(held) == 1 else np.array([each[0] for each in held])
        return [int(row) for row in chosen[:_COMPARED_FOR_COPIES]]


@dataclass
class Balance:
    """An epoch held against the baseline's."""

    expected: Epoch
    observed: Epoch

    @cached_property
    def diff(self) -> Diff:
        return diff(self.expected.due, self.observed.names)

    @property
    def size(self) -> int:
        return self.expected.dataset_size or len(self.expected.due)

    @cached_property
    def repeats(self) -> int:
        # What the baseline dropped from its last batch may turn up here, and may equal another sample.
        may_be_equal = (
            self.expected.own_repeats and not self.observed.identity.is_exact and self.expected.table.may_have_dropped
        )
        return max(0, len(self.diff.repeated) - (self.expected.table.tail - 1 if may_be_equal else 0))

    @property
    def missing(self) -> int:
        """A sample that the baseline lacks makes up for one that is lost."""
        return max(0, self.size - len(self.observed.names) + self.repeats)

    @property
    def tail(self) -> int:
        return self.observed.table.tail

    def breach(self, policy: str) -> str | None:
        """Return the name of the finding, if the policy does not allow this epoch."""
        table, missing = self.observed.table, self.missing if self.observed.table.complete else 0
        most_repeats = self.tail - 1 if policy in ("padded", "auto") else 0
        most_missing = self.tail - 1 if policy in ("dropped", "auto") else 0
        if policy == "auto" and missing:
            # Padding evens out the ranks, and dropping the last batch may then cut something else.
            dropped = table.drop_last or (table.may_have_dropped and missing > self.repeats)
            most_repeats = len(table.passes) - 1 if dropped else 0
        if self.repeats > most_repeats:
            return OVERLAP
        return MISSING if missing > most_missing else None

    @property
    def lost(self) -> Column:
        size, loaders = self.expected.dataset_size, self.expected.table.loaders
        if size and size == sum(loaders[0].parts):
            return diff(np.arange(size, dtype=np.uint32), self.observed.names).lost
        return distinct(self.diff.lost)

    def gaps(self) -> list[str]:
        if not self.observed.identity.reliable:
            return [listed(f"{reader} gave {len(rows)}" for reader, rows in self.observed.table.by_reader().items())]
        return self.expected.never_delivered(self.lost)


def baseline_epoch(evidence: Evidence, number: int) -> Epoch:
    identity, baseline = evidence.identity, evidence.baseline
    number = min(number, len(baseline.epochs) - 1)
    epoch = evidence.remember((identity, baseline, number), lambda: Epoch(identity, baseline, number))
    # An epoch that has run dry is a fault of its own, and says nothing of what the data is.
    return baseline_epoch(evidence, 0) if number and not len(epoch.table) else epoch


def judge(evidence: Evidence) -> Statements:
    if not evidence.plain:
        return
    baseline, identity = evidence.baseline, evidence.identity
    if not any(each.read or (each.listed and each.listed.rows.count) for each in baseline.passes):
        yield from _nothing_delivered(baseline)
        return
    single = ignores_ranks(evidence)
    runs = [trace for trace in evidence.comparable if trace.epochs and not (single and trace.is_distributed)]
    yield from map(Passed, NAMES)
    declared, (text, is_by_rows) = source.source_of(evidence), tokens.unit_of(evidence)
    if text:
        truth = "the smallest scenario" if text.source is None else "the source"
        yield Note(f"Coverage is judged on tokens, which are aligned with those of {truth}.")
        yield from evidence.in_each(runs, lambda trace: _judge_tokens(evidence, text, trace, alone=not is_by_rows))
    if declared and not (text and text.source is not None):
        yield from source.judge(evidence, declared)
    if evidence.options.source is not None and not declared:
        yield Unchecked(MISSING, "the source cannot be read in such a run; check the pipeline on the harness's ranks")
    if is_by_rows:
        yield Note(f"Samples are told apart by {identity}.")
        if evidence.options.coverage == "auto" and _is_drawn(evidence) and not baseline_epoch(evidence, 0).pass_length:
            yield Note(_OVERSAMPLED if _is_oversampled(evidence) else _JUDGED_AS_ANY)
        yield from evidence.in_each(runs, lambda trace: _judge_run(evidence, trace))
    has_one_rank_count = len({trace.layout.data_ranks for trace in runs}) == 1
    if baseline.is_distributed and has_one_rank_count and not (declared or baseline_epoch(evidence, 0).dataset_size):
        yield Unchecked(MISSING, "with one rank count alone, nothing shows what all the data is; add 1 to ranks=")
    if identity.doubt and is_by_rows:
        reason = next((each.error for each in baseline.of(ProbeFailed) if each.probe == "loaders"), identity.doubt)
        yield from (Unchecked(name, reason) for name in NAMES)
    if single:
        yield from (Unchecked(name, f"ranks were not checked: {SINGLE_GPU}", of_ranks=True) for name in NAMES)


def _judge_tokens(evidence: Evidence, text: tokens.Tokens, trace: Trace, *, alone: bool) -> Statements:
    """Beside rows, tokens can add a fault. They leave something unchecked only where there is a source."""
    if trace.scenario.is_only_compared and trace.scenario.hash_seed == 1 and not trace.scenario.delays:
        return
    observed, policy = Epoch(evidence.identity, trace, 0), evidence.options.coverage
    said = evidence.remember(("text", text, trace), lambda: list(tokens.judge(text, trace, policy)))
    for each in said:
        if isinstance(each, Fact) and (alone or text.source is not None or each.name == OVERLAP):
            lacks_a_fix = each.name == OVERLAP and not each.fix
            yield dataclasses.replace(each, fix=_fix_for_overlap(observed)) if lacks_a_fix else each
        elif isinstance(each, Unchecked):
            is_owed = alone or (text.source is not None and each.name == MISSING)
            if is_owed and _must_show_everything(evidence, trace):
                yield each
    if alone and not any(isinstance(each, Fact) for each in said):
        if random_batches.are_drawn(evidence.baseline):
            yield from random_batches.judge(evidence.baseline, trace, baseline_epoch(evidence, 0).names)
        yield from filter(None, [_copies(baseline_epoch(evidence, 0), observed)])


def _nothing_delivered(baseline: Trace) -> Statements:
    size = max((loader.size or 0 for loader in baseline.of(Loader)), default=0)
    yield from (Unchecked(name, "the smallest scenario delivered nothing") for name in NAMES)
    if size or not baseline.scenario.fuzzing:  # A size that was drawn may be 0.
        message = f"The data has length {size}, yet nothing is delivered." if size else "Nothing is delivered."
        fix = (
            "See that the data is where the pipeline looks for it, and that there is a full batch if drop_last is set."
        )
        yield Fact(MISSING, message, [baseline], fix=fix)


def _judge_run(evidence: Evidence, trace: Trace) -> Statements:
    key = ("coverage", evidence.identity, evidence.baseline, trace)
    for statement in evidence.remember(key, lambda: list(_judge_epochs(evidence, trace))):
        if isinstance(statement, Fact) and _may_be_chance(evidence, trace):
            yield from (Unchecked(name, _DRAWN) for name in NAMES if evidence.options.coverage != "any")
        elif not isinstance(statement, Unchecked) or _must_show_everything(evidence, trace):
            yield statement
    yield from _same_tail(evidence, trace)


def _must_show_everything(evidence: Evidence, trace: Trace) -> bool:
    """A run that is shorter than the baseline, or may have other data, can show a fault but owes no proof."""
    observed, expected = trace.scenario, evidence.baseline.scenario
    is_as_long = observed.last_batch >= expected.last_batch and observed.sweep >= expected.sweep
    return evidence.is_alike(trace) and is_as_long and not observed.habit


def _judge_epochs(evidence: Evidence, trace: Trace) -> Statements:
    epochs = [Epoch(evidence.identity, trace, number) for number in range(len(trace.epochs))]
    first, policy = baseline_epoch(evidence, 0), evidence.options.coverage
    if len(epochs[0].table) and (
        empty := [each.number for each in epochs if not len(each.table) and each.table.complete]
    ):
        fix = "An iterator runs only once. Make it anew in __iter__, not in __init__."
        yield Fact(MISSING, f"Epoch {empty[0]} delivers nothing, though the first one did.", [trace], fix=fix)
        return
    yield from _idle_members(epochs, evidence.baseline)
    is_drawn = policy == "any" or (policy == "auto" and _is_drawn(evidence))
    if not first.table.complete or (
        policy == "auto" and (first.pass_length or not is_drawn) and _counts_steps(first, epochs[0])
    ):
        yield from _judge_first_pass(first, epochs[0], policy)
        return
    for observed in epochs:
        balance = Balance(baseline_epoch(evidence, observed.number), observed)
        if not is_drawn:
            yield from _judge_pass(balance, policy)
        elif policy == "auto" and _is_oversampled(evidence) and observed.table.complete:
            yield from _judge_oversampled_pass(balance)
        else:
            yield from _judge_draws(balance, policy)


def _fact(name: str, message: str, expected: Epoch, observed: Epoch, witness: list[str]) -> Fact:
    return Fact(
        name,
        message,
        [observed.trace, expected.trace],
        witness,
        fix=_fix_for_overlap(observed) if name == OVERLAP else "",
    )


def _loss(message: str, expected: Epoch, observed: Epoch, witness: list[str], policy: str) -> Fact:
    fact = _fact(MISSING, message, expected, observed, witness)
    if policy in ("auto", "dropped") and _drops_tails_of_parts(expected, observed):
        fact.circumstance, fact.fix = TAILS_OF_PARTS, "If that is too much, carry each remainder on into the next file."
    return fact


def _drops_tails_of_parts(expected: Epoch, observed: Epoch) -> bool:
    """Tell whether all that is lost is a few whole batches of the baseline's first pass, in short and distant gaps."""
    if (
        not observed.identity.reliable or len(expected.shares) != 1 or expected.table.batch == 1
    ):  # Any gap is whole batches of 1.
        return False
    is_lost = ~among(expected.names[: until_repeat(expected.names)], observed.names)
    starts, ends = np.flatnonzero(np.diff(is_lost, prepend=False, append=False)).reshape(-1, 2).T
    boundaries = np.cumsum([0, *expected.table.shares[0].sizes])
    are_whole = np.isin(starts, boundaries).all() and np.isin(ends, boundaries).all()
    are_short = 0 < (ends - starts).max(initial=0) < observed.table.tail
    return bool(are_whole and are_short and len(starts) * _FEWEST_STEPS_IN_A_PART * observed.table.tail <= len(is_lost))


def _fix_for_overlap(observed: Epoch) -> str:
    scenario, is_stream = observed.trace.scenario, any(loader.stream for loader in observed.table.loaders)
    if scenario.mixed_hash_seeds:
        return "Each rank has its own hash seed. Sort a set before you split it, and replace hash() with zlib.crc32."
    if observed.trace.is_distributed and (
        is_stream or not (observed.table.loaders or observed.trace.built.kind == "sampler")
    ):
        advice = "Keep only this rank's share, and shuffle with the same seed on every rank before you split the data."
        return or_use(advice, "ShardedStream")
    if (
        observed.trace.is_distributed
        and not observed.table.complete
        and not any(each.declared for each in observed.table.passes)
    ):
        return "Give the sampler the same seed on every rank, and have each rank keep its own share of that order."
    if observed.trace.is_distributed:
        return "Use a DistributedSampler, with the same seed and the same dataset on every rank."
    if is_stream and scenario.workers > 1:
        advice = (
            "Each worker runs its own copy of an IterableDataset. In __iter__, keep only this worker's share, by the "
            "id and num_workers of torch.utils.data.get_worker_info()."
        )
        return or_use(advice, "ShardedStream")
    return ""


# Whole passes


def _judge_pass(balance: Balance, policy: str) -> Statements:
    expected, observed, name = balance.expected, balance.observed, balance.breach(policy)
    missing = balance.missing if observed.table.complete else 0
    if name == OVERLAP:
        verb = "deliveries are repeats" if balance.repeats > 1 else "delivery is a repeat"
        gaps = f", and {missing} never come" if missing else ""
        message = f"The data has {balance.size} samples. In epoch {observed.number}, {balance.repeats} {verb}{gaps}."
        witness = observed.holders(balance.diff.repeated) if observed.identity.reliable else []
        yield _fact(name, message, expected, observed, witness + (balance.gaps() if missing or not witness else []))
    elif name:
        message = f"Epoch {observed.number} never delivers {missing} of the {balance.size} samples."
        yield _loss(message, expected, observed, balance.gaps(), policy)
    elif not observed.identity.reliable and (copies := _copies(expected, observed)):
        yield copies
    elif not observed.table.complete:
        yield from (Unchecked(name, _UNREAD) for name in NAMES)
    elif len(balance.diff.lost) >= balance.tail:
        yield Unchecked(MISSING, _OTHER_SAMPLES)
    elif policy in ("exact", "padded") and expected.table.drop_last and not expected.dataset_size:
        yield Unchecked(MISSING, "what drop_last takes from the smallest scenario too cannot be seen")
    elif policy == "auto" and (balance.repeats or missing):
        how = "end with a few repeated samples" if balance.repeats else "drop a few samples at their end"
        yield Note(f'Some epochs {how}. For evaluation, pass coverage="exact".')
    if observed.identity.fields == (INDEX,) and not expected.dataset_size and not expected.trace.is_distributed:
        yield Note(
            f"The sampler keeps to {len(expected.due)} of the dataset's samples, which were taken for all the data."
        )


def _drops_the_same(epochs: list[Epoch]) -> bool:
    if not all(each.table.complete for each in epochs) or repeats_in(epochs[0].names):
        return False
    changes = [diff(epochs[0].names, each.names) for each in epochs[1:]]
    return not any(len(each.lost) or each.surplus for each in changes) and any(each.moved for each in changes)


def _same_tail(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    """If it may be chance, a longer run is asked for. That is judged like any other, and speaks for itself."""
    scenario = trace.scenario
    if scenario.is_only_compared or not evidence.is_alike(trace) or evidence.options.coverage != "auto":
        return
    epochs = [Epoch(evidence.identity, trace, number) for number in range(len(trace.epochs))]
    balance = Balance(baseline_epoch(evidence, 0), epochs[0])
    if not 0 < balance.size - len(epochs[0].table) < balance.tail or _is_drawn(evidence) or not _drops_the_same(epochs):
        return
    if chance.is_too_rare(-math.log(math.comb(balance.size, min(balance.missing, _NAMED))) * (len(epochs) - 1)):
        message = f"The order is shuffled, yet every epoch drops the same {counted(balance.missing, 'sample')}."
        yield Fact(MISSING, message, [trace, evidence.baseline], balance.gaps(), circumstance=SAME_TAIL)
    else:
        evidence.ask(scenario.but(epochs=max(scenario.epochs, _EPOCHS_TO_RULE_OUT_CHANCE)))


def _idle_members(epochs: list[Epoch], baseline: Trace) -> Iterator[Fact]:
    loaders = epochs[0].table.loaders
    if not loaders or not loaders[0].members or any(each.members != loaders[0].members for each in loaders):
        return
    if not all(each.table.complete and INDEX in each.table.rows.columns for each in epochs):
        return
    indices = concatenated(each.table.rows.columns[INDEX] for each in epochs)
    for number, first, end in loaders[0].members:
        elsewhere = int(((indices < first) | (indices >= end)).sum())
        if elsewhere == len(indices) and chance.too_many(
            elsewhere, elsewhere, 1 - (end - first) / sum(loaders[0].parts)
        ):
            message = f"Member {number} of the ConcatDataset never contributes a sample."
            yield Fact(MISSING, message, [epochs[0].trace, baseline], [f"never delivered: {first} to {end - 1}"])


# Draws


def _is_drawn(evidence: Evidence) -> bool:
    """Tell whether the baseline draws with replacement, or takes another subset in each epoch."""

    def compute() -> bool:
        epochs = [baseline_epoch(evidence, number) for number in range(len(evidence.baseline.epochs))]
        whole = [each for each in epochs if each.table.complete and len(each.table)]
        replaces = any(
            each.identity.is_exact and each.own_repeats and Balance(each, each).breach("auto") for each in whole
        )
        # Ranks that overlap each other, and never themselves, leave out other samples each time with no subset drawn.
        if whole and not whole[0].own_repeats and repeats_in(whole[0].names) >= len(whole[0].shares):
            return replaces
        changes = [diff(whole[0].names, each.names) for each in whole[1:]]
        return replaces or any(max(each.surplus, len(each.lost)) >= whole[0].table.tail for each in changes)

    return evidence.remember(("drawn", evidence.identity, evidence.baseline), compute)


def _is_oversampled(evidence: Evidence) -> bool:
    """Tell whether every epoch of the baseline has the same samples, in too few deliveries for that to be luck."""

    def compute() -> bool:
        epochs = [baseline_epoch(evidence, number) for number in range(len(evidence.baseline.epochs))]
        samples = distinct(epochs[0].names)
        if not epochs[0].identity.reliable or not epochs[0].own_repeats:
            return False
        if not all(each.table.complete and np.array_equal(distinct(each.names), samples) for each in epochs):
            return False
        # Unless the dataset has just so many, the first epoch only says which samples there are.
        tests = epochs if epochs[0].dataset_size == len(samples) else epochs[1:]
        return chance.is_too_rare(sum(chance.log_chance_of_no_gap(len(each.names), len(samples)) for each in tests))

    return evidence.remember(("oversampled", evidence.identity, evidence.baseline), compute)


def _judge_oversampled_pass(balance: Balance) -> Statements:
    expected, observed = balance.expected, balance.observed
    due, delivered = distinct(expected.names), distinct(observed.names)
    lost = diff(due, delivered).lost
    # A sample that the baseline lacks makes up for one that is lost.
    if len(due) - len(delivered) >= balance.tail:
        message = f"Epoch {observed.number} never delivers {len(lost)} of the {len(due)} samples"
        if len(observed.names) < len(due):
            yield _fact(MISSING, f"{message}.", expected, observed, expected.never_delivered(lost))
        else:
            yield _fact(OVERLAP, f"{message}, and repeats others.", expected, observed, expected.never_delivered(lost))
    elif len(lost) >= balance.tail:
        yield Unchecked(MISSING, _OTHER_SAMPLES)
    else:
        yield from (each for each in _judge_draws(balance, "auto") if each != Unchecked(MISSING, _DRAWN))


def _may_be_chance(evidence: Evidence, trace: Trace) -> bool:
    """Without an index, only other seeds show that the pipeline picks its samples, or their number, at random."""
    identity, baseline = evidence.identity, evidence.baseline
    if identity.is_exact or not is_drawn_from(baseline) or not baseline_epoch(evidence, 0).table.complete:
        return False
    if identity.reliable and not baseline_epoch(evidence, 0).own_repeats:
        return False
    for run in (baseline,) if identity.reliable else (baseline, trace):
        if reseeded := evidence.ask(run.scenario.but(experiment="nudge", generator="*")):
            for number in range(min(len(run.epochs), len(reseeded.epochs))):
                before, after = Epoch(identity, run, number), Epoch(identity, reseeded, number)
                change, dropped = (
                    diff(before.names, after.names),
                    before.table.tail if before.table.may_have_dropped else 1,
                )
                if after.table.complete and (len(before.names) != len(after.names) or change.surplus >= dropped):
                    return True
    return False


def _judge_draws(balance: Balance, policy: str) -> Statements:
    expected, observed = balance.expected, balance.observed
    change = diff(expected.names, observed.names)
    # Readers may agree, if that is what it takes to give what a single reader gives.
    is_as_expected = observed.identity.reliable and max(change.surplus, len(change.lost)) < observed.table.tail
    if is_as_expected and (observed.trace is not expected.trace or len(observed.shares) == 1):
        return
    if copies := _copies(expected, observed):
        yield copies
    elif policy != "any":
        yield Unchecked(MISSING, _DRAWN)
        if repeats_in(observed.names) > observed.own_repeats and not (
            observed.identity.is_exact and expected.own_repeats
        ):
            yield Unchecked(OVERLAP, _DRAWN)


def _copies(expected: Epoch, observed: Epoch) -> Fact | None:
    """Find two readers that begin with the very same samples, beyond chance."""
    identity, readers = observed.identity, observed.table.by_reader()
    names, known = identity.names(observed.table), Tally.of(identity.names(expected.table))
    if not (identity.is_exact or len(known.names) >= FEWEST_IDS or is_telling(identity.names(expected.table))):
        return None
    collision = float(((known.counts / max(1, known.counts.sum())) ** 2).sum())
    seen: dict[bytes, Reader] = {}
    for reader, rows in readers.items():
        start = names[rows[:_COMPARED_FOR_COPIES]]
        twin = seen.setdefault(start.tobytes(), reader)
        if twin != reader and chance.too_many(len(start), len(start), collision, occasions=math.comb(len(readers), 2)):
            message = f"{str(twin).capitalize()} and {reader} deliver the very same samples."
            return _fact(OVERLAP, message, expected, observed, [])
    return None


# The first pass


def _counts_steps(expected: Epoch, observed: Epoch) -> bool:
    """Tell whether a loop takes as many steps on each of several ranks, which go through their own shares again."""
    if observed.trace.built.kind not in ("loop", "iterable", "script") or len(observed.table.passes) <= len(
        expected.table.passes
    ):
        return False
    same_steps = {each.steps for each in (*expected.table.passes, *observed.table.passes)} == {
        expected.table.passes[0].steps
    }
    return same_steps and observed.own_repeats > expected.own_repeats


def _judge_first_pass(expected: Epoch, observed: Epoch, policy: str) -> Statements:
    length = expected.pass_length or (
        len(expected.due) if expected.table.complete and not expected.own_repeats else None
    )
    if length and policy != "any" and observed.shares:
        yield from _judge_cycle(expected, observed, length, policy)
    elif copies := _copies(expected, observed):
        yield copies
    elif observed.identity.reliable and random_batches.are_drawn(expected.trace):
        yield from random_batches.judge(expected.trace, observed.trace, expected.names)
        if policy != "any":
            yield Unchecked(MISSING, _DRAWN)
    elif policy != "any":
        yield from _repeats_in_prefix(expected, observed)
        yield Unchecked(MISSING, _DRAWN if observed.identity.is_exact and expected.own_repeats else _UNREAD)


def _judge_cycle(expected: Epoch, observed: Epoch, length: int, policy: str) -> Statements:
    # In whole batches, this is each reader's part of the first pass. What lies beyond may be its second.
    fair = length // observed.table.tail * observed.table.batch * observed.table.datasets
    window = concatenated(share[: min(fair, until_repeat(share))] for share in observed.shares)
    repeated = diff(window[:0], window).repeated
    allowed = (
        max(observed.table.tail - 1, int(_UNEQUAL_SHARES * len(window))) if observed.identity.fields != (INDEX,) else 0
    )
    lost = diff(distinct(expected.names), observed.names).lost
    if len(repeated) > min(allowed, max(0, len(window) // 2 - 1)):
        message = f"Within the first pass, {len(repeated)} of {len(window)} deliveries repeat a sample."
        yield _fact(OVERLAP, message, expected, observed, observed.holders(repeated))
    elif not fair and (copies := _copies(expected, observed)):
        yield copies
    elif not fair or any(len(share) < fair for share in observed.shares):
        yield from (Unchecked(name, _UNREAD) for name in NAMES)
    elif len(lost) >= observed.table.tail:
        if not all(map(repeats_in, observed.shares)) or length - len(distinct(observed.names)) < observed.table.tail:
            yield Unchecked(MISSING, _UNREAD)
            return
        message = f"Every reader has begun again, and {len(lost)} of {length} samples have not been delivered."
        yield _loss(message, expected, observed, expected.never_delivered(lost), policy)


def _repeats_in_prefix(expected: Epoch, observed: Epoch) -> Statements:
    """Data may hold equal samples, so readers are held against how often the baseline repeats in as many deliveries."""
    if not observed.identity.reliable:  # `judge` gives the reason, once for all the runs.
        return
    each = min(len(expected.names), len(observed.names)) // max(1, len(observed.shares))
    starts = [share[:each] for share in observed.shares]
    window = concatenated(starts)
    shared, natural = repeats_in(window) - sum(map(repeats_in, starts)), repeats_in(expected.names)
    if chance.too_many(shared, shared + natural, 1 / 2):
        message = f"Within the first pass, {shared} of {len(window)} deliveries repeat a sample."
        yield _fact(OVERLAP, message, expected, observed, observed.holders(diff(window[:0], window).repeated))
        return
    if observed.identity.is_exact and expected.own_repeats:  # With replacement, only copies would be a fault.
        return
    # An endless stream is judged on what was read, if the readers deal out the very samples that the baseline read.
    is_endless = not any(each.steps or (each.declared or 0) > each.read for each in observed.table.passes)
    is_dealt_out = all(2 * among(start, expected.names).sum() >= len(start) for start in starts)
    if not (is_endless and is_dealt_out and shared <= natural):
        yield Unchecked(OVERLAP, _UNREAD)


# One GPU


def ignores_ranks(evidence: Evidence) -> bool:
    """Tell whether this looks like a single-GPU pipeline that nobody asked to check on several ranks."""
    options = evidence.options
    if options.ranks or options.virtual_ranks or options.nodes or not evidence.plain:
        return False
    if any(evidence.events(DataParallel)):
        return False
    baseline = evidence.baseline
    runs = [
        trace for trace in evidence.comparable if trace.is_distributed and trace.epochs and evidence.is_alike(trace)
    ]
    runs = [
        trace
        for trace in runs
        if trace.scenario.workers == runs[0].scenario.workers and _must_show_everything(evidence, trace)
    ]
    if not runs or baseline.is_distributed or not baseline.epochs:
        return False
    key = ("single", evidence.identity, baseline, *runs)
    return evidence.remember(key, lambda: all(_each_rank_has_everything(evidence, trace) for trace in runs))


def _each_rank_has_everything(evidence: Evidence, trace: Trace) -> bool:
    expected, observed = baseline_epoch(evidence, 0), Epoch(evidence.identity, trace, 0)
    names, rank_tail = evidence.identity.names(observed.table), observed.table.tail // len(observed.table.passes)
    shares = [names[rows] for rows in observed.table.by_rank().values()]
    if expected.pass_length:
        return all(
            until_repeat(share) > expected.pass_length - min(rank_tail, expected.pass_length / 3) for share in shares
        )
    if not (expected.table.complete and observed.table.complete):
        length = min(map(len, shares))
        return trace.scenario.seeding != "same" or all(
            np.array_equal(share[:length], shares[0][:length]) for share in shares
        )
    dropped = min(rank_tail - 1, (len(expected.names) - 1) // 2) if observed.table.may_have_dropped else 0
    if any(len(share) < len(expected.names) - dropped for share in shares) or not len(expected.names):
        return False
    is_drawn = not evidence.identity.reliable or _is_drawn(evidence) or bool(expected.own_repeats)
    return is_drawn or all(len(diff(expected.due, share).lost) <= dropped for share in shares)


def wants_mixed_hash_seeds(evidence: Evidence) -> bool:
    """Real ranks each have their own hash seed, unless the user has set one. With `setup`, ours need one parent."""
    is_set = os.environ.get("PYTHONHASHSEED", "random") not in ("", "random")
    return not is_set and not evidence.options.setup and max(evidence.options.ranks or [2]) > 1


def plan(shapes: Shapes) -> Iterator[Scenario]:
    yield from shapes.other_start_methods()
    several = shapes.distributed(workers=0)
    # The ranks that a script starts are all forked from it, on one node.
    if several.scenario.ranks > 1 and not several.scenario.spawns and not ignores_ranks(shapes.evidence):
        if wants_mixed_hash_seeds(shapes.evidence):
            yield several.scenario.but(mixed_hash_seeds=True)
        yield from shapes.on_nodes()


def _explains_a_start_method(cause: Fact, consequence: Fact) -> bool:
    same_start = cause.runs[0].scenario.start == consequence.runs[0].scenario.start
    return consequence.name != "start-method-dependent" or same_start


_FOLLOW_FROM_COVERAGE = ("start-method-dependent", "worker-count-dependent", "world-size-dependent")

CHECK = Check(
    family="coverage",
    judge=judge,
    plan=plan,
    findings=(
        FindingType(
            OVERLAP,
            meaning="A sample is delivered more often than the coverage policy allows.",
            fix='Give each sample to one rank and one worker only. If repeats are intended, pass coverage="any".',
            suspects=ORDER,
            circumstances=(FEW_IN_COMMON,),
            folds=(MISSING, "skewed-mixture", "uneven-ranks", "wrong-length", *_FOLLOW_FROM_COVERAGE),
            explains=_explains_a_start_method,
            essential=True,
            varies=("ranks", "workers"),
        ),
        FindingType(
            MISSING,
            meaning="A sample is never delivered, beyond what the coverage policy allows.",
            fix="Split the data over ranks once and over workers once, and keep the remainder: a sampler on top of a "
            'dataset that is already split loses most of it. If a subset is intended, pass coverage="any".',
            suspects=ORDER,
            circumstances=(SAME_TAIL, TAILS_OF_PARTS),
            folds=("skewed-mixture", *_FOLLOW_FROM_COVERAGE),
            explains=_explains_a_start_method,
            essential=True,
            varies=("ranks", "workers"),
        ),
    ),
)
