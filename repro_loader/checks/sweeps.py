"""Judge the coverage of long epochs from their sweeps: the ids of all their samples, loaded or not."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from repro_loader.checks import id_counts
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import loaders_in, unnamed_ledger
from repro_loader.checks.statements import Note, Passed, Statements, Unchecked
from repro_loader.checks.tally import ANY_NOTE, COUNTS_ALONE_NOTE, NAMES, tail_note
from repro_loader.trace.events import IdCounts, reader_name
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted

if TYPE_CHECKING:
    from repro_loader.trace.shares import Shares

READABLE = ("index", "key")


def kind_of(trace: Trace) -> str | None:
    """Return the kind of ids that every pass of the run has listed."""
    passes = [each for passes in trace.epochs for each in passes]
    kinds = {sweep.kind for each in passes for sweep in each.sweeps}
    return kinds.pop() if len(kinds) == 1 and all(each.sweeps for each in passes) else None


def shares_of(evidence: Evidence, trace: Trace, epoch: int) -> Shares:
    import numpy as np  # only long epochs are worth its import

    from repro_loader.trace.shares import Shares

    passes, loaders, kind = evidence.passes(trace, epoch), loaders_in(trace, epoch), kind_of(trace)
    stream = any(loader.stream for loader in loaders)
    parts: dict[str, list[Any]] = {}
    for sweep in (sweep for each in passes for sweep in each.sweeps):
        name = reader_name(sweep.rank, sweep.worker if stream else None)
        parts.setdefault(name, []).append(np.frombuffer(sweep.numbers, sweep.numbers.typecode))
    ledger = unnamed_ledger(evidence, trace, epoch)
    batch = 1 if isinstance(ledger, str) else ledger.tail // len(parts)  # a rank's list may hold several workers'
    indexed = loaders[0] if kind == "index" and loaders else None
    return Shares(
        {name: arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for name, arrays in parts.items()},
        [each.steps or 0 for each in passes],
        [each.declared for each in passes],
        max(1, batch),
        any(loader.drop_last for loader in loaders),
        indexed.size if indexed else None,
        indexed.members if indexed else [],
    )


def judge_run(evidence: Evidence, trace: Trace) -> Statements:
    """Both `trace` and its reference have sweeps."""
    reference, kind = evidence.reference(trace), kind_of(trace)
    if reason := _why_incomparable(evidence, trace, reference):
        yield from (Unchecked(name, reason) for name in NAMES)
        return
    epochs = [
        evidence.remember(("counts", trace, reference, epoch), lambda: _count(evidence, trace, epoch))  # noqa: B023
        for epoch in range(len(trace.epochs))
    ]
    counts, runs = [each for each, _ in epochs], [trace, reference]
    if any(alone for _, alone in epochs):
        if not all(loader.batch_size for loader in loaders_in(trace, 0)):
            yield from (Unchecked(name, "the stream makes its own random batches; pass key=") for name in NAMES)
            return
        yield Note(COUNTS_ALONE_NOTE)
    if not trace.epochs[0][0].read_to_end:
        read = counted(trace.scenario.last_batch, "batch")
        yield Note(f"Beyond the first {read}: indices requested, contents not checked.")
    policy = id_counts.policy_for(evidence.options.coverage, counts)
    if policy != evidence.options.coverage:
        yield Note(ANY_NOTE)
    yield from map(Passed, NAMES)
    yield from id_counts.idle_members(counts, runs)
    for each, alone in epochs:
        facts = list(id_counts.breaches(each, policy, runs, readable=kind in READABLE))
        yield from (dataclasses.replace(fact, witness=()) if alone else fact for fact in facts)
        if policy == "auto" and not facts and (each.repeats or each.missing):
            yield Note(tail_note(each.repeats))


def _why_incomparable(evidence: Evidence, trace: Trace, reference: Trace) -> str:
    if isinstance(ledger := unnamed_ledger(evidence, trace, 0), str):
        return ledger
    layouts = {tuple(loader.parts) for each in (trace, reference) for loader in loaders_in(each, 0)}
    if kind_of(trace) != kind_of(reference) or (kind_of(trace) == "index" and len(layouts) > 1):
        return "the dataset differs between ranks and is too large to compare by content; pass key="
    return ""


def _count(evidence: Evidence, trace: Trace, epoch: int) -> tuple[IdCounts, bool]:
    """Also return whether random contents left only the number of samples to compare."""
    from repro_loader.trace.shares import absent_from, count_ids

    reference, by_content = evidence.reference(trace), kind_of(trace) == "content"
    first = shares_of(evidence, reference, 0)
    usual = shares_of(evidence, reference, epoch) if 0 < epoch < len(reference.epochs) else first
    ours = usual if trace is reference else shares_of(evidence, trace, epoch)
    if evidence.options.coverage != "auto" and (usual.size or 0) - sum(map(len, usual.ids.values())) >= usual.batch:
        usual.size = None  # the sampler keeps to a part of the dataset
    tail = len(usual.ids) * usual.batch
    alone = by_content and len(absent_from(first.counted()[0], ours.counted()[0])) >= tail
    if alone:
        usual = first = _anonymous(usual)
        ours = _anonymous(ours)
    counts = count_ids(ours, usual, usual if by_content else first, epoch, multiset=by_content)
    if alone and usual.drop_last:  # what the reference dropped from its last batch may turn up here
        counts.repeats = max(0, counts.repeats - tail + 1)
    return counts, alone


def _anonymous(shares: Shares) -> Shares:
    return dataclasses.replace(shares, ids={reader: ids * 0 for reader, ids in shares.ids.items()})
