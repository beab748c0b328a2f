"""Give each delivered sample an identity: its key, else its index, else the digest of its stable fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from repro_loader.checks.evidence import Evidence
from repro_loader.trace.events import EpochStart, Loader, Sample, Unobservable, reader_name
from repro_loader.trace.trace import Pass, Trace

NO_BOUNDARIES = "samples cannot be told apart in the batches; pass key= to say where their ids are"


class Item(NamedTuple):
    identity: Hashable
    rank: int
    worker: int | None
    batch: int
    sample: Sample | None

    @property
    def who(self) -> str:
        return f"{reader_name(self.rank, self.worker)} (batch {self.batch})"


@dataclass
class Ledger:
    """What one epoch of one run delivered, over one rank of each replica group."""

    kind: Literal["key", "index", "content", "count"]
    items: list[Item]
    ranks: int
    workers: int  # those that split a stream between them; 0 where a sampler decides
    batch: int
    drop_last: bool
    complete: bool
    loaders: int = 1

    @property
    def tail(self) -> int:
        """A tail is fewer samples than this."""
        return self.ranks * max(1, self.workers) * self.batch * self.loaders

    def counts(self) -> Counter[Hashable]:
        return Counter(item.identity for item in self.items)

    def by_reader(self) -> dict[tuple[int, int | None], list[Item]]:
        readers: dict[tuple[int, int | None], list[Item]] = {}
        for item in self.items:
            readers.setdefault((item.rank, item.worker if self.workers else None), []).append(item)
        return readers

    def name(self, item: Item) -> str:
        if self.kind in ("key", "index") or item.sample is None:
            return str(item.identity)
        values = item.sample.shown or item.sample.fields
        text = ", ".join(f"{path}={value}" if path and not path.isdigit() else value for path, value in values.items())
        return text if len(values) == 1 and len(text) <= 60 else f"({text[:60]}{'...' * (len(text) > 60)})"

    def renamed(self, kind: Literal["index", "content", "count"], identify: Callable[[Sample], Hashable]) -> Ledger:
        items = [item._replace(identity=identify(item.sample)) if item.sample else item for item in self.items]
        return Ledger(kind, items, self.ranks, self.workers, self.batch, self.drop_last, self.complete, self.loaders)


def loaders_in(trace: Trace, epoch: int) -> list[Loader]:
    """Return the passes begun in an epoch, or else the earlier ones, which may still be going on."""
    began = {start.rank: start.time for start in reversed(trace.of(EpochStart))}
    own = [each for each in trace.of(Loader) if each.time > began.get(each.rank, 0) and trace.epoch_of(each) == epoch]
    return own or trace.of(Loader)


def _items(each: Pass) -> Iterator[Item]:
    if any(batch.ids is not None for batch in each.batches):
        for number, batch in enumerate(each.batches):
            worker = each.fetches[number].worker if each.direct else None
            yield from (Item(name, each.rank, worker, number, None) for name in batch.ids or ())
    elif each.fetches:
        yield from (Item(None, each.rank, d.worker, d.batch, d.sample) for d in each.deliveries())
    else:  # a plain iterable of single values has no other boundaries than these
        for number, batch in enumerate(each.batches):
            yield Item(None, each.rank, None, number, Sample(None, batch.fields, batch.shown))


def _volume_per_sample(passes: Sequence[Pass]) -> float:
    samples = sum(len(fetch.samples) for each in passes for fetch in each.fetches)
    return sum(batch.volume for each in passes for batch in each.batches) / max(1, samples)


def unnamed_ledger(evidence: Evidence, trace: Trace, epoch: int) -> Ledger | str:
    """Return the ledger before samples without a key get an identity, or the reason why there can be none."""
    passes, loaders = evidence.passes(trace, epoch), loaders_in(trace, epoch)
    batches = [batch for each in passes for batch in each.batches]
    keyed = any(batch.ids is not None for batch in batches)
    datasets = max(
        Counter(rank for rank, _ in {(loader.rank, loader.dataset) for loader in loaders}).values(), default=1
    )
    if not keyed and batches:
        if problem := trace.of(Unobservable):
            return problem[0].reason
        if not any(each.fetches for each in passes):
            if loaders or any(batch.volume > 1 or list(batch.fields) != [""] for batch in batches):
                return NO_BOUNDARIES
        elif not all(each.direct for each in passes):
            # The loader's samples stand for the delivered ones, unless the code in between keeps another share of them.
            usual = _volume_per_sample(evidence.passes(evidence.reference(trace), 0))
            if datasets > 1 or not 0.75 * usual <= _volume_per_sample(passes) <= 1.34 * usual:
                return NO_BOUNDARIES
    items = [item for each in passes for item in _items(each)]
    sizes = [*Counter((item.rank, item.batch) for item in items).values()]
    sizes += [loader.batch_size or 1 for loader in loaders]
    return Ledger(
        "key" if keyed else "count",
        items,
        len(passes),
        max((loader.workers for loader in loaders if loader.stream), default=0),
        max(sizes, default=1),
        any(loader.drop_last for loader in loaders),
        not any(each.truncated for each in passes),
        datasets,
    )


def _content(fields: Sequence[str]) -> Callable[[Sample], Hashable]:
    return lambda sample: tuple(sample.fields.get(path) for path in fields)


def _samples(ledger: Ledger) -> list[Sample]:
    return [item.sample for item in ledger.items if item.sample]


def _keep_fields(candidates: Sequence[str], still_fits: Callable[[list[str]], bool]) -> list[str]:
    if still_fits(list(candidates)):
        return list(candidates)
    kept: list[str] = []
    for path in candidates:
        if still_fits([*kept, path]):
            kept.append(path)
    return kept


def stable_fields(evidence: Evidence, reference: Trace) -> list[str]:
    """Return the fields that every epoch of the reference delivers alike, the most telling first."""

    def compute() -> list[str]:
        found = [unnamed_ledger(evidence, reference, epoch) for epoch in range(len(reference.epochs))]
        ledgers = [ledger for ledger in found if isinstance(ledger, Ledger) and _samples(ledger)]
        if not ledgers:
            return []
        first, *later = map(_samples, [ledger for ledger in ledgers if ledger.complete] or ledgers[:1])
        paths = list(dict.fromkeys(path for sample in first for path in sample.fields))
        paths.sort(key=lambda path: -len({sample.fields.get(path) for sample in first}))
        slack = ledgers[0].tail - 1 if ledgers[0].drop_last else min(ledgers[0].tail - 1, len(first) // 4)

        def recurs(fields: list[str]) -> bool:
            usual = Counter(map(_content(fields), first))
            return all((Counter(map(_content(fields), each)) - usual).total() <= slack for each in later)

        return _keep_fields(paths, recurs)

    return evidence.remember(("stable", reference), compute)


def _index_applies(ours: Ledger, usual: Ledger, traces: Sequence[tuple[Trace, int]], stable: list[str]) -> bool:
    loaders = [loader for trace, epoch in traces for loader in loaders_in(trace, epoch)]
    samples = [*_samples(usual), *_samples(ours)]
    if ours.loaders > 1 or len({tuple(loader.parts) for loader in loaders}) != 1 or not loaders[0].parts:
        return False
    if any(sample.position is None for sample in samples):
        return False
    if usual.ranks > 1 and not stable and len(usual.items) >= usual.ranks * sum(loaders[0].parts):
        return False  # every rank may be numbering a share of its own
    # One index must mean one sample: ranks may have shuffled or chosen their datasets differently.
    contents: dict[int | None, Hashable] = {}
    content = _content(stable)
    return all(contents.setdefault(sample.position, content(sample)) == content(sample) for sample in samples)


def ledgers(evidence: Evidence, trace: Trace, epoch: int) -> tuple[Ledger, Ledger] | str:
    """Return an epoch's ledger and the reference's, with comparable identities."""
    reference = evidence.reference(trace)
    return evidence.remember((trace, reference, epoch), lambda: _ledgers(evidence, trace, epoch))


def _ledgers(evidence: Evidence, trace: Trace, epoch: int) -> tuple[Ledger, Ledger] | str:
    reference = evidence.reference(trace)
    if not reference.epochs:
        return "the loop ran no epoch"
    usual_epoch = min(epoch, len(reference.epochs) - 1)
    ours, usual = unnamed_ledger(evidence, trace, epoch), unnamed_ledger(evidence, reference, usual_epoch)
    if isinstance(ours, str) or isinstance(usual, str):
        return ours if isinstance(ours, str) else str(usual)
    if usual.kind == "key":
        ours.kind = "key"
        return ours, usual
    whole = ours.complete and usual.complete
    stable = stable_fields(evidence, reference)
    # In a prefix, nothing shows which fields are random.
    if _index_applies(ours, usual, [(trace, epoch), (reference, usual_epoch)], stable if usual.complete else []):
        return ours.renamed("index", lambda s: s.position), usual.renamed("index", lambda s: s.position)
    fields = _familiar_fields(ours, usual, stable) if whole else stable
    distinct = len(set(map(_content(fields), _samples(usual))))
    drew = any(fetch.draws for each in reference.epochs[usual_epoch] for fetch in each.fetches)
    if whole and 2 * distinct < len(usual.items) and (drew or fields != stable):
        fields = []  # a few values, such as labels, can agree or differ by chance
    if not fields and stable and 2 * len(set(map(_content(stable), _samples(usual)))) >= len(usual.items):
        fields = stable  # other samples than the reference's, but each of them is still expected once
    kind: Literal["content", "count"] = "content" if fields else "count"
    return ours.renamed(kind, _content(fields)), usual.renamed(kind, _content(fields))


def _familiar_fields(ours: Ledger, usual: Ledger, stable: list[str]) -> list[str]:
    """Leave out fields that hold new values in this run, such as a worker's id."""

    def familiar(fields: list[str]) -> bool:
        new = set(map(_content(fields), _samples(ours))) - set(map(_content(fields), _samples(usual)))
        return len(new) < min(usual.tail, 1 + len(usual.items) // 2)

    return _keep_fields(stable, familiar)
