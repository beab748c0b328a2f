"""Two pipelines, such as training and validation, must have no sample in common on any rank."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from repro_loader.checks import sweeps
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import Item, Ledger, loaders_in, stable_fields, unnamed_ledger
from repro_loader.checks.statements import Fact, Passed, Statement, Statements, Unchecked
from repro_loader.trace.events import Sample
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed

_NAME = "shard-overlap"


def judge(first: Evidence, second: Evidence) -> Statements:
    pairs = [
        (trace, other)
        for trace in first.plain
        if (other := second.find(trace.scenario)) and trace.epochs and other.epochs
    ]
    if not pairs:
        yield Unchecked(_NAME, "no scenario ran for both pipelines")
    for one, other in pairs:
        sides = [(first, one), (second, other)]
        if _ids_compare(sides):
            yield _judge_sweeps(sides)
        elif one.scenario.sweep or not _ids_compare([(side, side.reference(trace)) for side, trace in sides]):
            yield _judge_pair(sides)


def _ids_compare(sides: list[tuple[Evidence, Trace]]) -> bool:
    """Tell whether both have a name for every sample, though one at least was too long to be recorded whole."""
    if not any(sweeps.kind_of(trace) for _, trace in sides):
        return False
    kinds = {sweeps.kind_of(trace) or (None if trace.truncated else "index") for _, trace in sides}
    layouts = {tuple(loader.parts) for _, trace in sides for loader in loaders_in(trace, 0)}
    if kinds != {"index"}:
        return len(kinds) == 1 and kinds != {"content"}
    # Indices compare only within one dataset, of which each must take a part.
    sizes = [loader.size or 0 for _, trace in sides for loader in loaders_in(trace, 0)]
    return len(layouts) == 1 and min(sizes, default=0) < sum(*layouts)


def _judge_sweeps(sides: list[tuple[Evidence, Trace]]) -> Statement:
    import numpy as np

    def ids(evidence: Evidence, trace: Trace) -> Any:
        if not sweeps.kind_of(trace):
            return np.unique([delivery.sample.position or 0 for delivery in trace.samples])
        epochs = (sweeps.shares_of(evidence, trace, epoch) for epoch in range(len(trace.epochs)))
        return np.unique(np.concatenate([shares.counted()[0] for shares in epochs]))

    common = np.intersect1d(ids(*sides[0]), ids(*sides[1]), assume_unique=True)
    readable = sweeps.kind_of(sides[0][1]) != "hashed key"
    witness = [f"in both: {listed(common[:8].tolist(), 8)}"] * readable
    return _overlap(sides[0][1], len(common), witness) if len(common) else Passed(_NAME)


def _overlap(trace: Trace, count: int, witness: list[str]) -> Fact:
    message = f"The two pipelines have {counted(count, 'sample')} in common."
    if trace.scenario.seeding == "per-rank":
        message += " Ranks with different seeds disagree on the split: give it a generator of its own."
    return Fact(_NAME, message, [trace], witness, cause="two-pipelines")


def _judge_pair(sides: list[tuple[Evidence, Trace]]) -> Statement:
    ledgers = []
    for evidence, trace in sides:
        epochs = [unnamed_ledger(evidence, trace, epoch) for epoch in range(len(trace.epochs))]
        if reason := next((each for each in epochs if isinstance(each, str)), None):
            return Unchecked(_NAME, reason)
        whole = [each for each in epochs if isinstance(each, Ledger)]
        ledgers.append(Ledger(**{**vars(whole[0]), "items": [item for each in whole for item in each.items]}))
    if (ledgers[0].kind == "key") != (ledgers[1].kind == "key"):
        return Unchecked(_NAME, "only one of the two is a sampler; hand over two samplers or two loaders")
    if ledgers[0].kind != "key":
        if (named := _name_samples(sides, ledgers)) is None:
            return Unchecked(_NAME, "the two have no stable field in common that tells samples apart; pass key=")
        ledgers = named
    ours: dict[Hashable, Item] = {item.identity: item for item in reversed(ledgers[0].items)}
    common = {item.identity: item for item in reversed(ledgers[1].items) if item.identity in ours}
    if not common:
        whole_data = all(ledger.complete for ledger in ledgers)
        return Passed(_NAME) if whole_data else Unchecked(_NAME, "only a prefix was read; raise max_batches=")
    witness = [
        f"sample {ledgers[1].name(item)} is in the first on {ours[name].who} and in the second on {item.who}"
        for name, item in list(common.items())[:3]
    ]
    return _overlap(sides[0][1], len(common), witness)


def _name_samples(sides: list[tuple[Evidence, Trace]], ledgers: list[Ledger]) -> list[Ledger] | None:
    stable = [stable_fields(evidence, evidence.reference(trace)) for evidence, trace in sides]
    fields = [path for path in stable[0] if path in stable[1]]

    def content(sample: Sample) -> Hashable:
        return tuple(sample.fields.get(path) for path in fields)

    samples = [[item.sample for item in ledger.items if item.sample] for ledger in ledgers]
    loaders = [loader for _, trace in sides for loader in loaders_in(trace, 0)]
    parts = {tuple(loader.parts) for loader in loaders}
    by_index = [ledger.renamed("index", lambda sample: sample.position) for ledger in ledgers]
    counts = [ledger.counts() for ledger in by_index]
    # Indices compare only within one dataset. Two of equal length are each read whole, or differ in content.
    if (
        len(parts) == 1
        and not any(None in each for each in counts)
        and min(map(len, counts)) < sum(*parts) - ledgers[0].tail
    ):
        known = {sample.position: content(sample) for sample in samples[0]}
        clashes = any(known.get(sample.position, content(sample)) != content(sample) for sample in samples[1])
        if not clashes or len(set(known.values())) < len(known):
            return by_index
    telling = all(
        len(set(map(content, each))) * len(trace.epochs) >= 0.75 * len(each) > 0
        for each, (_, trace) in zip(samples, sides, strict=True)
    )
    return [ledger.renamed("content", content) for ledger in ledgers] if fields and telling else None
