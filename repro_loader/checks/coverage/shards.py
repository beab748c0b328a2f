"""The ranks and workers together must deliver what the contract says. The ledger counts, and this words it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from repro_loader.checks.check import ORDER, FindingType, or_use, rule
from repro_loader.checks.circumstances import FEW_IN_COMMON
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import (
    Aside,
    Blind,
    Circumstance,
    Held,
    Note,
    Statements,
    Unexamined,
    Violated,
    part_of,
)
from repro_loader.checks.ranks import SINGLE_GPU, ignores_ranks
from repro_loader.checks.shapes import Shapes
from repro_loader.errors import UsageError
from repro_loader.history.events import Failure, Loader, ProbeFailed, ScriptStopped, Source
from repro_loader.history.trace import Trace
from repro_loader.ledger.account import Account, Basis, Bounds
from repro_loader.ledger.contract import Contract
from repro_loader.ledger.diff import among, until_repeat
from repro_loader.ledger.ledger import Ledger
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.source import account_against
from repro_loader.ledger.tokens import Cutting, Tokens
from repro_loader.settings.names import MISSING, OVERLAP
from repro_loader.settings.perturbations import MixHashSeeds, ReadSource, Reseed
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import counted

NAMES = (OVERLAP, MISSING)
TAILS_OF_PARTS = Circumstance(
    "warning",
    condition="several readers leave out less than one global batch here and there, as at the end of each file",
    remark="Each gap is less than one global batch, as when the end of each file is dropped to keep ranks in step.",
)
_RESAMPLED_ONCE = Circumstance(
    "warning",
    condition="the smallest run repeats some samples in place of others, the same ones in every epoch",
    remark="Others come more than once in their place, which is right only if the data is resampled once on purpose.",
)

_FEWEST_STEPS_IN_A_PART = 8  # Gaps that come more often are a wrong stride.
_FOLLOW_FROM_COVERAGE = ("start-method-dependent", "worker-count-dependent", "world-size-dependent")
_CARRY_OVER = "Carry what is left of the buffer over into the next row, and split the documents over the readers once."
_FIND_THE_DATA = (
    "See that the data is where the pipeline looks for it, and that there is a full batch if drop_last is set."
)
_CONTRACTS = {
    Contract.DRAWN: "The smallest scenario repeats samples or takes a subset, so coverage was judged as `any`.",
    Contract.PADDED: "The smallest scenario repeats samples without drawing them, so as much padding was allowed.",
}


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
            yield several.scenario.plus(MixHashSeeds())
        yield from shapes.on_nodes()


def _explains_a_start_method(cause: Violated, consequence: Violated) -> bool:
    same_start = cause.runs[0].scenario.start == consequence.runs[0].scenario.start
    return consequence.name != "start-method-dependent" or same_start


@FindingType(
    OVERLAP,
    meaning="A sample is delivered more often than the coverage policy allows.",
    fix='Give each sample to one rank and one worker only. If repeats are intended, pass coverage="any".',
    suspects=ORDER,
    circumstances=(FEW_IN_COMMON,),
    folds=(MISSING, "skewed-mixture", "uneven-ranks", "wrong-length", *_FOLLOW_FROM_COVERAGE),
    explains=_explains_a_start_method,
    essential=True,
    varies=("ranks", "workers"),
)
@FindingType(
    MISSING,
    meaning="A sample is never delivered, beyond what the coverage policy allows.",
    fix="Split the data over ranks once and over workers once, and keep the remainder: a sampler on top of a "
    'dataset that is already split loses most of it. If a subset is intended, pass coverage="any".',
    suspects=ORDER,
    circumstances=(TAILS_OF_PARTS, _RESAMPLED_ONCE),
    folds=("skewed-mixture", *_FOLLOW_FROM_COVERAGE),
    explains=_explains_a_start_method,
    essential=True,
    varies=("ranks", "workers"),
)
@rule(plan, by_loader=True)
def judge(evidence: Evidence) -> Statements:
    if not evidence.plain:
        return
    if not evidence.baseline.has_batches:
        yield from _nothing_delivered(evidence.baseline)
        return
    _ask_for_a_single_reader(evidence)
    ledger, single = evidence.ledger(), ignores_ranks(evidence)
    runs = [trace for trace in evidence.comparable if trace.epochs and not (single and trace.is_distributed)]
    is_in_doubt = ledger.contract is Contract.DRAWN or any(_has_a_fault(ledger, trace) for trace in runs)
    if is_in_doubt and ledger.may_depend_on_draws:
        ledger = evidence.ledger(evidence.ask(ledger.reference.scenario.plus(Reseed())))
    yield from _how_it_was_judged(ledger)
    yield from evidence.in_each(runs, partial(_judge_run, evidence, ledger))
    yield from _against_the_source(evidence, ledger)
    for name in NAMES:
        yield Unexamined(name, "with one reader alone, nothing shows what all the data is; pass source=")
    if single:
        yield from (Blind(name, f"ranks were not checked: {SINGLE_GPU}", of_ranks=True) for name in NAMES)


def _nothing_delivered(baseline: Trace) -> Statements:
    size = max((loader.size or 0 for loader in baseline.of(Loader)), default=0)
    yield from (Unexamined(name, "the smallest scenario delivered nothing") for name in NAMES)
    # A size that was drawn may be 0, and the harness may have ended a script before this loader's turn.
    if (size or not baseline.scenario.fuzzing) and not baseline.of(ScriptStopped):
        message = f"The data has length {size}, yet nothing is delivered." if size else "Nothing is delivered."
        yield Violated(MISSING, message, [baseline], fix=_FIND_THE_DATA)


def _ask_for_a_single_reader(evidence: Evidence) -> None:
    """Several readers cannot show what all the data is, since they may already lose or repeat some of it."""
    ledger, options, scenario = evidence.ledger(), evidence.options, evidence.baseline.scenario
    if len(ledger.epochs[0].sizes) > 1 and not _knows_the_size(ledger) and not callable(options.replicas):
        evidence.ask(scenario.but(ranks=options.fewest_ranks, workers=0, control=True))


def _knows_the_size(ledger: Ledger) -> bool:
    return isinstance(due := ledger.due(0), Samples) and due.size is not None


def _epochs_to_judge(ledger: Ledger, trace: Trace) -> range:
    """Where only a part of an epoch is compared, the next could show no more."""
    return range(len(trace.epochs) if ledger.epochs[0].closed else 1)


def _has_a_fault(ledger: Ledger, trace: Trace) -> bool:
    accounts = (ledger.account(trace, epoch) for epoch in _epochs_to_judge(ledger, trace))
    return any(account.has_overlap or account.has_loss for account in accounts)


def _how_it_was_judged(ledger: Ledger) -> Statements:
    if ledger.cutting:
        yield Aside("Coverage is judged on tokens, which are aligned with those of the smallest scenario.", "tokens")
    else:
        yield Aside(f"Samples are told apart by {ledger.identity}.", f"samples by {ledger.identity}")
    if ledger.draws_each_batch:
        yield Aside("The script draws each batch at random, so only ranks that draw the same ones overlap.")
    elif ledger.policy == "auto" and ledger.contract in _CONTRACTS and not ledger.one_pass:
        yield Note(_CONTRACTS[ledger.contract])


def _judge_run(evidence: Evidence, ledger: Ledger, trace: Trace) -> Statements:
    passes = [trace.data_passes(epoch) for epoch in range(len(trace.epochs))]
    dry = [epoch for epoch, own in enumerate(passes) if all(each.steps == 0 for each in own)]
    if dry and dry[0]:
        fix = "An iterator runs only once. Make it anew in __iter__, not in __init__."
        yield Violated(MISSING, f"Epoch {dry[0]} delivers nothing, though the first one did.", [trace], fix=fix)
        return
    for epoch in _epochs_to_judge(ledger, trace):
        account = ledger.account(trace, epoch)
        if not account.has_overlap and (cutting := evidence.units.cutting) and not ledger.cutting and not epoch:
            account = evidence.once(_text_in_other_rows, ledger, cutting, trace) or account
        if account.has_overlap:
            yield _overlap(ledger, trace, epoch, account)
        elif account.has_loss:
            yield _loss(ledger, trace, epoch, account)
        if evidence.owes_proof(trace):
            yield from _held_or_blind(ledger, trace, account)


def _text_in_other_rows(ledger: Ledger, cutting: Cutting, trace: Trace) -> Account | None:
    """Rows that the reference lacks may hold text that several readers have, each with other cuts."""
    got, usual = (Tokens.of(run, 0, cutting) for run in (trace, ledger.reference))
    account = got.beside(usual) if got and usual and ledger.contract is Contract.ONCE else None
    return account if account and got and account.repeated.low > (got.tail if got.closed else 0) else None


def _held_or_blind(ledger: Ledger, trace: Trace, account: Account) -> Statements:
    # The reference agrees with itself. That proves something only of repeats among exact names, or with a known size.
    is_trivial = trace is ledger.reference and ledger.policy != "any"
    for name, count, slack, proves in (
        (OVERLAP, account.repeated, account.may_repeat, ledger.identity.is_exact or not ledger.epochs[0].own_repeats),
        (MISSING, account.lost, account.may_lose, _knows_the_size(ledger)),
    ):
        if count.exceeds(slack):
            yield Blind(name, "what is lost cannot be told apart from what is repeated")
        elif not count.is_within(slack):
            yield Blind(name, _doubt(ledger, count))
        elif proves or not is_trivial:
            yield Held(name, _part(ledger, trace, account))
    has_a_tail = account.has_held and not account.noise and (account.lost.low or account.repeated.low)
    if has_a_tail and (ledger.policy, ledger.contract, account.basis) == ("auto", Contract.ONCE, Basis.EPOCH):
        how = "end with a few repeated samples" if account.repeated.low else "drop a few samples at their end"
        yield Aside(f'Some epochs {how}. For evaluation, pass coverage="exact".')


def _doubt(ledger: Ledger, count: Bounds) -> str:
    failed = [each.error for each in ledger.reference.of(ProbeFailed) if each.probe == "loaders"]
    if ledger.identity.doubt and not ledger.cutting:
        return next(iter(failed), ledger.identity.doubt)
    return count.doubt or "some of the data is repeated, and there is too little of it to tell that from padding"


def _part(ledger: Ledger, trace: Trace, account: Account) -> str:
    usual = ledger.epochs[0]
    if account.basis is Basis.FIRST_PASS:
        return "on the first pass through the data"
    if ledger.contract is Contract.DRAWN and ledger.policy == "auto" and account.basis is Basis.EPOCH:
        return "on what a single reader draws"
    size = usual.dataset_size if isinstance(usual, Samples) and ledger.contract is not Contract.DRAWN else None
    if size and account.size < size and len({len(each) for each in ledger.epochs}) == 1:
        return f"on the {account.size} of the dataset's {size} samples that the sampler keeps to"
    return "on the indices that the sampler asks for" if usual.table.is_listed else part_of([trace])


def _overlap(ledger: Ledger, trace: Trace, epoch: int, account: Account) -> Violated:
    count, noun, witness = account.repeated.low, account.noun, [] if account.twins else account.repeats()
    if account.twins:
        message = f"{str(account.twins[0]).capitalize()} and {account.twins[1]} deliver the very same samples."
    elif account.basis is Basis.READERS:
        message = f"Of the first {counted(account.size, noun)}, {count} come from several readers."
    else:
        when = f"epoch {epoch}" if account.basis is Basis.EPOCH else "the first pass"
        verb = "deliveries are repeats" if count > 1 else "delivery is a repeat"
        gaps = f", and {lost} never come" if (lost := account.lost.low) > account.noise else ""
        message = f"The data has {counted(account.size, noun)}. In {when}, {count} {verb}{gaps}."
        witness = list(dict.fromkeys(witness + (account.gaps() if gaps else [])))
    return Violated(OVERLAP, message, [trace, ledger.reference], witness, fix=_fix_for_overlap(ledger, trace))


def _loss(ledger: Ledger, trace: Trace, epoch: int, account: Account) -> Violated:
    amounts = f"{account.lost.low} of the {counted(account.size, account.noun)}"
    message = f"Epoch {epoch} never delivers {amounts}."
    if account.basis is Basis.FIRST_PASS:
        message = f"Every reader has begun again, and {amounts} have not been delivered."
    fact = Violated(MISSING, message, [trace, ledger.reference], account.gaps())
    usual = ledger.samples(ledger.reference, min(epoch, len(ledger.epochs) - 1))
    if ledger.policy in ("auto", "dropped") and _drops_tails_of_parts(usual, ledger.samples(trace, epoch)):
        fact.circumstance, fact.fix = TAILS_OF_PARTS, "If that is too much, carry each remainder on into the next file."
    elif ledger.contract is Contract.PADDED and account.lost.low <= ledger.account(ledger.reference, 0).lost.low:
        fact.circumstance, fact.fix = _RESAMPLED_ONCE, "See that no index wraps around, and resample in each epoch."
    return fact


def _drops_tails_of_parts(usual: Samples, got: Samples) -> bool:
    """Tell whether all that is lost is a few whole batches of the reference's first pass, in short and distant gaps."""
    # With one sample a batch, any gap is whole batches.
    if not got.identity.reliable or len(usual.sizes) != 1 or usual.table.batch == 1:
        return False
    is_lost = ~among(usual.names[: until_repeat(usual.names)], got.names)
    starts, ends = np.flatnonzero(np.diff(is_lost, prepend=False, append=False)).reshape(-1, 2).T
    boundaries = np.cumsum([0, *usual.table.shares[0].sizes])
    are_whole = np.isin(starts, boundaries).all() and np.isin(ends, boundaries).all()
    are_short = 0 < (ends - starts).max(initial=0) < got.tail
    return bool(are_whole and are_short and len(starts) * _FEWEST_STEPS_IN_A_PART * got.tail <= len(is_lost))


def _fix_for_overlap(ledger: Ledger, trace: Trace) -> str:
    table = ledger.samples(trace, 0).table
    is_stream = any(loader.stream for loader in table.loaders)
    if trace.scenario.has(MixHashSeeds):
        return "Each rank has its own hash seed. Sort a set before you split it, and replace hash() with zlib.crc32."
    if not trace.is_distributed:
        advice = (
            "Each worker runs its own copy of an IterableDataset. In __iter__, keep only this worker's share, by the "
            "id and num_workers of torch.utils.data.get_worker_info()."
        )
        return or_use(advice, "ShardedStream") if is_stream and trace.scenario.workers > 1 else ""
    if ledger.draws_each_batch:
        return "Add the rank to the seed of the generator that draws the batches."
    if trace.built.kind == "script" and trace.scenario.seeding == "per-rank":
        return "Each rank draws its own split or order. Seed them all alike before the data is split or shuffled."
    if is_stream or not (table.loaders or trace.built.kind == "sampler"):
        advice = "Keep only this rank's share, and shuffle with the same seed on every rank before you split the data."
        return or_use(advice, "ShardedStream")
    if not table.complete and not any(each.declared for each in table.passes):
        return "Give the sampler the same seed on every rank, and have each rank keep its own share of that order."
    return "Use a DistributedSampler, with the same seed and the same dataset on every rank."


def _against_the_source(evidence: Evidence, ledger: Ledger) -> Statements:
    """Only a rank imports the user's code, so a run reads the source. It speaks of the joined batches, if any."""
    if evidence.options.source is None or ledger.policy == "any":
        return
    scenario = Scenario(start=ledger.reference.scenario.start).plus(ReadSource())
    trace = evidence.whole.ask(scenario) or evidence.whole.tried(scenario)
    if trace and (failures := trace.of(Failure)):
        raise UsageError(f"source: reading it failed with {failures[0].error}")
    if not trace or not trace.of(Source):
        yield Blind(MISSING, "the source cannot be read in such a run; check the pipeline on the harness's ranks")
        return
    whole = ledger if evidence.whole is evidence else evidence.whole.ledger()
    account = evidence.once(account_against, trace, whole)
    if account.has_loss:
        message = f"Epoch 0 never delivers {account.lost.low} of the source's {counted(account.size, account.noun)}."
        fix = _CARRY_OVER if account.noise else "Find what filters or cuts the data between the source and the loader."
        yield Violated(MISSING, message, [evidence.baseline], account.gaps(), fix=fix)
    else:
        yield Held(MISSING) if account.lost.is_within(account.may_lose) else Blind(MISSING, account.lost.doubt)
