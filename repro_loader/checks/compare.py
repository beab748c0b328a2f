"""Compare two runs. A run reduces to an order and a content; the factor that differs names the finding."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import zip_longest

from repro_loader.trace.digest import combine
from repro_loader.trace.events import Batch, Loader, Sample
from repro_loader.trace.trace import Delivery, Pass, Trace

INDEX, KEY, SAMPLE, BATCH = "<index>", "<key>", "<sample>", "<batch>"
Columns = dict[str, list[Hashable]]


def comparable_epochs(one: Trace, other: Trace) -> Iterator[int]:
    for epoch, both in enumerate(zip(one.epochs, other.epochs, strict=False)):
        yield epoch
        # What workers had prefetched when we cut an epoch short depends on timing, and leaks into the next.
        if any(each.truncated and not each.read_to_end for passes in both for each in passes):
            return


def field_difference(one: Batch | Sample, other: Batch | Sample) -> tuple[str, str, str]:
    """Return the first field that differs and its two values."""
    path = next((path for path in {**one.fields, **other.fields} if one.fields.get(path) != other.fields.get(path)), "")
    values = [each.shown.get(path) or each.fields.get(path, "(absent)") for each in (one, other)]
    if values[0] == values[1]:
        values = [f"{values[0]} with digest {each.fields.get(path)}" for each in (one, other)]
    return f"field {path!r}" if path else "value", values[0], values[1]


def side_by_side(heading: str, values: Sequence[str], labels: Sequence[str]) -> list[str]:
    width = max(map(len, labels)) + 1
    return [heading, *(f"  {label + ':':<{width}} {value}" for label, value in zip(labels, values, strict=True))]


def batch_difference(one: Trace, other: Trace, labels: Sequence[str] = ("one", "other")) -> list[str] | None:
    """Describe the first batch that differs between two runs on equally many ranks."""
    for epoch in comparable_epochs(one, other):
        for ours, theirs in zip(one.epochs[epoch], other.epochs[epoch], strict=False):
            if witness := pass_difference(ours, theirs, labels):
                return witness
    return None


def pass_difference(ours: Pass, theirs: Pass, labels: Sequence[str]) -> list[str] | None:
    where = f"rank {ours.rank}, epoch {ours.epoch}"
    for number, (left, right) in enumerate(zip(ours.batches, theirs.batches, strict=False)):
        if left.digest != right.digest:
            worker = ours.fetches[number].worker if ours.direct and ours.fetches else None
            field, *values = field_difference(left, right)
            by = "" if worker is None else f" (worker {worker})"
            return side_by_side(f"{where}, batch {number}{by}, {field}", values, labels)
    counts = [len(each.batches) + len(each.skimmed) for each in (ours, theirs)]
    if len(ours.batches) == len(theirs.batches) and ours.skimmed != theirs.skimmed:
        for number, digests in enumerate(zip(ours.skimmed, theirs.skimmed, strict=False), len(ours.batches)):
            if digests[0] != digests[1]:
                return side_by_side(f"{where}, batch {number}", [f"digest {each:x}" for each in digests], labels)
    if counts[0] != counts[1] and all(each.read_to_end or not each.truncated for each in (ours, theirs)):
        return side_by_side(where, [f"{count} batches" for count in counts], labels)
    return None


def columns(passes: Sequence[Pass]) -> Columns:
    """Return, for each way of naming a sample, the names in the order of delivery."""
    samples = [delivery.sample for each in passes for delivery in each.deliveries()]
    table: Columns = {
        KEY: [name for each in passes for batch in each.batches for name in batch.ids or ()],
        INDEX: [sample.position for sample in samples if sample.position is not None],
        **{path: [sample.fields.get(path) for sample in samples] for path in (samples[0].fields if samples else ())},
        SAMPLE: [combine(sample.fields) for sample in samples if sample.fields],
        BATCH: [batch.digest for each in passes for batch in each.batches],
    }
    return {name: values for name, values in table.items() if values}


def id_column(one: Columns, other: Columns, *, by_index: bool = True) -> str | None:
    """Return the column that names the same samples in both."""
    for name in (name for name in one if name in other and name != BATCH and (by_index or name != INDEX)):
        ours, theirs = set(one[name]), set(other[name])
        nearly_unique = len(ours) >= 0.75 * len(one[name])
        if name in (KEY, INDEX) or (nearly_unique and 2 * len(ours & theirs) >= min(len(ours), len(theirs))):
            return name
    return None


def same_indexing(one: Trace, other: Trace) -> bool:
    return len({tuple(loader.parts) for trace in (one, other) for loader in trace.of(Loader)}) == 1


def content_difference(one: Trace, other: Trace, labels: Sequence[str]) -> list[str] | None:
    """Describe a sample that both runs deliver, with different content."""
    for epoch in comparable_epochs(one, other):
        ours, theirs = ([d for each in trace.epochs[epoch] for d in each.deliveries()] for trace in (one, other))
        tables = [columns(trace.epochs[epoch]) for trace in (one, other)]
        if not all(SAMPLE in table for table in tables):
            continue
        if any(len(table.get(KEY, ())) != len(table[SAMPLE]) for table in tables):  # several ids to a sample
            tables[0].pop(KEY, None)
        name = id_column(*tables, by_index=same_indexing(one, other))
        if name is None:
            drew = any(fetch.draws for each in one.epochs[epoch] for fetch in each.fetches)
            known = set(tables[0][SAMPLE])
            new = [delivery for delivery in theirs if combine(delivery.sample.fields) not in known]
            if drew and not one.truncated and not other.truncated and 2 * len(new) > len(theirs):
                return [f"epoch {epoch}: {len(new)} of {len(theirs)} samples with {labels[1]} are new"]
        elif pair := _changed_sample(dict(zip(tables[0][name], ours, strict=False)), theirs, tables, name):
            field, *values = field_difference(pair[0].sample, pair[1].sample)
            return side_by_side(f"epoch {epoch}, {sample_name(pair[0].sample, name)}, {field}", values, labels)
    return None


def _changed_sample(
    ours: Mapping[Hashable, Delivery], theirs: list[Delivery], tables: list[Columns], name: str
) -> tuple[Delivery, Delivery] | None:
    known = set(tables[0][SAMPLE])
    rows = list(zip(tables[1][name], tables[1][SAMPLE], theirs, strict=False))
    # A repeat that pads the epoch may rightly differ from the first copy.
    unchanged = {identity for identity, digest, _ in rows if digest in known}
    changed = [(ours[each], delivery) for each, _, delivery in rows if each in ours and each not in unchanged]
    return max(changed, key=lambda pair: bool(pair[0].sample.shown and pair[1].sample.shown), default=None)


def sample_name(sample: Sample, column: str) -> str:
    if column in sample.fields:
        return f"the sample with {column or 'value'} {sample.shown.get(column) or sample.fields[column]}"
    return "a sample" if sample.position is None else f"sample {sample.position}"


def same_global_order(one: Sequence[Pass], other: Sequence[Pass], column: str) -> bool:
    """Tell whether `other`'s ranks, dealt samples, batches or blocks, follow the order of `one`'s, up to a tail."""
    orders = [list(_global_orders(passes, column)) for passes in (one, other)]
    return any(all(a == b for a, b in zip(ours, theirs, strict=False)) for ours in orders[0] for theirs in orders[1])


def _global_orders(passes: Sequence[Pass], column: str) -> Iterator[list[Hashable]]:
    shares = [columns([each]).get(column, []) for each in passes]
    batch = max((len(fetch.samples) for each in passes for fetch in each.fetches), default=0)
    batch = batch or max((len(each.batches[0].ids or ()) for each in passes if each.batches), default=1) or 1
    for step in (1, batch, max(1, *map(len, shares))):
        chunks = [[share[start : start + step] for start in range(0, len(share), step)] for share in shares]
        yield [name for turn in zip_longest(*chunks, fillvalue=[]) for chunk in turn for name in chunk]
