"""Tell a pipeline that was written for one GPU from one that shards badly."""

from __future__ import annotations

from collections import Counter

from repro_loader.checks import sweeps
from repro_loader.checks.compare import BATCH, INDEX, KEY, columns
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import unnamed_ledger
from repro_loader.trace.trace import Pass, Trace

SINGLE_GPU = (
    "every rank delivers all the data, as a single-GPU pipeline would; "
    "if it is meant for several ranks, pass ranks= (--ranks 1,2)"
)


def ignores_ranks(evidence: Evidence) -> bool:
    """Tell whether this looks like a single-GPU pipeline that nobody asked to check on several ranks."""
    runs = [trace for trace in evidence.plain if evidence.is_distributed(trace) and trace.epochs]
    asked = evidence.options.ranks is not None
    return bool(runs) and not asked and all(_each_rank_has_everything(evidence, trace) for trace in runs)


def _each_rank_has_everything(evidence: Evidence, trace: Trace) -> bool:
    reference = evidence.reference(trace)
    if evidence.is_distributed(reference) or not reference.epochs:
        return False
    passes = evidence.passes(trace, 0)
    if sweeps.kind_of(trace) and sweeps.kind_of(reference):
        return all(_swept(each) >= 0.99 * _swept(reference.epochs[0][0]) for each in passes)
    ours, usual = (unnamed_ledger(evidence, each, 0) for each in (trace, reference))
    if isinstance(ours, str) or isinstance(usual, str):
        if not trace.truncated:
            whole = sum(batch.volume for batch in reference.epochs[0][0].batches)
            return all(sum(batch.volume for batch in each.batches) >= 0.75 * whole for each in passes)
    elif ours.complete and usual.complete:
        shares = Counter(item.rank for item in ours.items)
        dropped = (ours.batch - 1) * ours.workers if ours.drop_last else 0
        return all(shares[each.rank] >= max(len(usual.items) - dropped, 0.51 * len(usual.items)) for each in passes)
    tables = [columns([each]) for each in passes]
    name = next((name for name in (KEY, INDEX) if name in tables[0]), BATCH)
    return trace.scenario.seeding != "same" or all(table.get(name) == tables[0].get(name) for table in tables)


def _swept(each: Pass) -> int:
    return sum(len(sweep.numbers) for sweep in each.sweeps)
