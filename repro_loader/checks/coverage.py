"""Each epoch, the ranks and workers together must deliver the data as the coverage policy says."""

from __future__ import annotations

from collections.abc import Iterator

from repro_loader.checks import first_pass, sweeps
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import Ledger, ledgers, loaders_in
from repro_loader.checks.single_gpu import SINGLE_GPU, ignores_ranks
from repro_loader.checks.statements import Fact, Note, Passed, Statements, Unchecked
from repro_loader.checks.tally import (
    ANY_NOTE,
    COUNTS_ALONE_NOTE,
    NAMES,
    SMALLEST_EXPECTED_SHARE,
    Tally,
    copies,
    copies_message,
    idle_message,
    is_by_design,
    tail_note,
)
from repro_loader.trace.events import Fetch
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted

_EPOCHS_TO_RULE_OUT_CHANCE = 6


def judge(evidence: Evidence) -> Statements:
    single = ignores_ranks(evidence)
    facts: dict[tuple[object, ...], Fact] = {}
    for trace in (trace for trace in evidence.plain if not (single and evidence.is_distributed(trace))):
        for statement in _judge_run(evidence, trace):
            if not isinstance(statement, Fact):
                yield statement
                continue
            # Runs that differ in less than this would only repeat the finding, each at the price of another run.
            kind = (statement.name, trace.scenario.readers, bool(trace.scenario.workers), trace.scenario.seeding)
            facts.setdefault(kind, statement).also.append(trace)
    for fact in facts.values():
        fact.cause = _cause_of_overlap(fact.runs[0]) if fact.name == "shard-overlap" else fact.cause
        yield evidence.under_other_seeding(fact, lambda twin: _is_clean(evidence, twin))
    if single:
        yield from (Unchecked(name, f"workers were checked, ranks were not: {SINGLE_GPU}") for name in NAMES)


def _cause_of_overlap(trace: Trace) -> str:
    """`trace` is the smallest run of its kind that shows the overlap."""
    loaders, one_rank = loaders_in(trace, 0), len(set(trace.groups)) == 1
    if any(loader.stream for loader in loaders):
        return "stream-over-ranks" if not one_rank else "stream-over-workers" if trace.scenario.workers > 1 else ""
    return "sampler-over-ranks" if (loaders or trace.built.kind == "sampler") and not one_rank else ""


def _is_clean(evidence: Evidence, trace: Trace) -> bool:
    return not any(isinstance(statement, Fact) for statement in _judge_run(evidence, trace))


def _judge_run(evidence: Evidence, trace: Trace) -> Statements:
    if not trace.epochs:
        return
    yield from _empty_epochs(trace)
    if sweeps.kind_of(evidence.reference(trace)) and sweeps.kind_of(trace):
        yield from sweeps.judge_run(evidence, trace)
    elif not _is_brief(evidence, trace):
        yield from _judge_deliveries(evidence, trace)


def _is_brief(evidence: Evidence, trace: Trace) -> bool:
    """Tell whether this is a short run for another purpose, beside runs that show whole epochs."""
    usual = next((each for each in evidence.plain if each.scenario.seed == evidence.options.seed), trace)
    if sweeps.kind_of(usual):
        return not trace.scenario.sweep
    return trace.truncated and not usual.truncated and trace.scenario.max_batches < usual.scenario.max_batches


def _judge_deliveries(evidence: Evidence, trace: Trace) -> Statements:
    yield from _idle_members(evidence, trace)
    policy, reference = _policy(evidence, trace), evidence.reference(trace)
    if policy != evidence.options.coverage:
        yield Note(ANY_NOTE)
    for epoch in range(len(trace.epochs)):
        pair = ledgers(evidence, trace, epoch)
        if isinstance(pair, str):
            yield from (Unchecked(name, pair) for name in NAMES)
        elif not pair[1].items:
            yield from (Unchecked(name, "the smallest scenario delivered nothing") for name in NAMES)
        elif pair[0].complete and pair[1].complete:
            yield from _judge_epoch(evidence, trace, epoch, policy, *pair)
        elif reference.truncated or not trace.scenario.habit:  # an epoch that the loop left early says nothing
            yield from _judge_prefix(trace, reference, policy, *pair)


def _size(evidence: Evidence, reference: Trace, usual: Ledger) -> int | None:
    """Return the size of the dataset, where indices tell it."""
    loaders = loaders_in(reference, 0)
    if usual.kind != "index" or not loaders:
        return None
    whole = not evidence.is_distributed(reference) or all(each.size == sum(each.parts) for each in loaders)
    return loaders[0].size if whole else None


def _policy(evidence: Evidence, trace: Trace) -> str:
    reference = evidence.reference(trace)
    if evidence.options.coverage != "auto":
        return evidence.options.coverage
    found = [ledgers(evidence, reference, epoch) for epoch in range(len(reference.epochs))]
    epochs = [pair[0] for pair in found if not isinstance(pair, str) and pair[0].items]
    for usual in epochs:
        if not usual.complete:
            if usual.kind != "count" and first_pass.pass_length(usual) is None:
                return "any"
        elif usual.kind in ("key", "index"):
            tally = Tally.of(usual, usual, _size(evidence, reference, usual))
            own_repeats = sum(
                len(share) - len({item.identity for item in share}) for share in usual.by_reader().values()
            )
            by_design = is_by_design(tally.breach("auto"), tally.repeats, own_repeats > 0)
            if by_design or len(usual.counts().keys() - epochs[0].counts().keys()) >= usual.tail:
                return "any"
    return "auto"


def _judge_epoch(evidence: Evidence, trace: Trace, epoch: int, policy: str, ours: Ledger, usual: Ledger) -> Statements:
    reference = evidence.reference(trace)
    runs, size = [trace, reference], _size(evidence, reference, usual)
    if size is not None and policy != "auto" and size - len(usual.items) >= usual.tail:
        size = None  # the sampler keeps to a part of the dataset
    tally = Tally.of(ours, usual, size)
    yield from map(Passed, NAMES)
    if ours.kind == "count":
        yield Note(COUNTS_ALONE_NOTE)
    # Readers may agree if that is what it takes to give what a single reader gives.
    matches = trace is not reference and (ours.counts() - usual.counts()).total() < ours.tail
    if (policy == "any" or trace is reference) and not matches and (twins := copies(ours)):
        yield Fact("shard-overlap", copies_message(twins), runs)
    elif policy == "any" or (ours.kind == "count" and _same_volume(evidence, runs, epoch)):
        return
    elif (name := tally.breach(policy)) == "shard-overlap":
        gaps = f", and {tally.missing} never come" if tally.missing else ""
        verb = "deliveries are repeats" if tally.repeats > 1 else "delivery is a repeat"
        message = f"The data has {tally.size} samples. In epoch {epoch}, {tally.repeats} {verb}{gaps}."
        yield Fact(name, message, runs, tally.repeat_witness() + (tally.gap_witness() if tally.missing else []))
    elif name:
        message = f"Epoch {epoch} never delivers {tally.missing} of the {tally.size} samples."
        yield Fact(name, message, runs, tally.gap_witness())
    elif policy == "auto" and (tally.repeats or tally.missing):
        yield Note(tail_note(tally.repeats))
        if epoch == 1 and not tally.repeats:
            yield from _always_dropped(evidence, trace, tally)


def _same_volume(evidence: Evidence, runs: list[Trace], epoch: int) -> bool:
    """A stream that yields whole batches may cut the same data into more or fewer of them."""
    passes = [evidence.passes(trace, min(epoch, len(trace.epochs) - 1)) for trace in runs]
    batches = [[batch for each in side for batch in each.batches] for side in passes]
    samples = [sum(len(fetch.samples) for each in side for fetch in each.fetches) for side in passes]
    return samples[0] != samples[1] and len({sum(batch.volume for batch in side) for side in batches}) == 1


def _drops_the_same(evidence: Evidence, trace: Trace) -> bool:
    pairs = [ledgers(evidence, trace, epoch) for epoch in range(len(trace.epochs))]
    orders = [tuple(item.identity for item in pair[0].items) for pair in pairs if not isinstance(pair, str)]
    return len(set(orders)) > 1 and len(set(map(frozenset, orders))) == 1


def _always_dropped(evidence: Evidence, trace: Trace, tally: Tally) -> Iterator[Fact]:
    scenario = trace.scenario
    varied = scenario.attempt or scenario.delays or scenario.hash_seed != 1 or scenario.seeding == "per-rank"
    if varied or len(tally.ours.counts()) < len(tally.ours.items) or not _drops_the_same(evidence, trace):
        return
    longer = evidence.ask(scenario.but(epochs=max(scenario.epochs, _EPOCHS_TO_RULE_OUT_CHANCE)))
    if longer and _drops_the_same(evidence, longer):
        message = f"The order is shuffled, yet every epoch drops the same {counted(tally.missing, 'sample')}."
        runs = [longer, evidence.reference(trace)]
        yield Fact("missing-samples", message, runs, tally.gap_witness(), circumstance="same-tail")


def _judge_prefix(trace: Trace, reference: Trace, policy: str, ours: Ledger, usual: Ledger) -> Statements:
    runs, length = [trace, reference], first_pass.pass_length(usual)
    cycles = length is not None and length < len(usual.items)
    if policy != "any" and length and ours.kind != "count" and (found := first_pass.breach(ours, usual, length)):
        yield Fact(found[0], found[1], runs, found[2])
    elif twins := copies(ours):
        yield Fact("shard-overlap", copies_message(twins), runs)
    noisy = ours.kind in ("content", "count") and not cycles and any(fetch.draws for fetch in reference.of(Fetch))
    if noisy:
        yield Unchecked(
            "shard-overlap", "only a prefix of random samples was read; pass key= to say where their ids are"
        )
    else:
        yield Passed("shard-overlap")
    if cycles or policy == "any":
        yield Passed("missing-samples")
    else:
        yield Unchecked("missing-samples", "only a prefix of each epoch was read; raise max_batches= to read it all")


def _empty_epochs(trace: Trace) -> Iterator[Fact]:
    delivered = [any(each.batches for each in passes) for passes in trace.epochs]
    loaders = loaders_in(trace, 0)
    size = max((loader.size or 0 for loader in loaders), default=trace.epochs[0][0].declared or 0)
    if size and not any(delivered):
        # With `drop_last`, data that fills a batch may still be too little for one batch on each reader.
        batch = max((loader.batch_size or 1 for loader in loaders if loader.drop_last), default=0)
        if not 0 < batch <= size < batch * trace.scenario.readers:
            yield Fact("missing-samples", f"The data has length {size}, yet nothing is delivered.", [trace])
    elif delivered[0] and not all(delivered):
        message = f"Epoch {delivered.index(False)} delivers nothing, though the first one did."
        yield Fact("missing-samples", message, [trace], cause="used-up")


def _idle_members(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    loaders = loaders_in(trace, 0)
    if trace.truncated or not loaders or len({str(loader.members) for loader in loaders}) > 1:
        return
    positions = [sample.position for fetch in trace.of(Fetch) for sample in fetch.samples]
    if not positions or None in positions:
        return
    total, reference = sum(loaders[0].parts), evidence.reference(trace)
    for number, first, end in loaders[0].members:
        expected = len(positions) * (end - first) / total
        if expected >= SMALLEST_EXPECTED_SHARE and not any(first <= (each or 0) < end for each in positions):
            witness = [f"never delivered: {first} to {end - 1}"]
            yield Fact("missing-samples", idle_message(number), [trace, reference], witness)
