"""One screen on a whole stream: its stages from the source to the loss, and what fills it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from repro_loader.history.lessons import FieldUse
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger.classes import declared_and_observed, members_of
from repro_loader.ledger.diff import Tally, among, diff, distinct
from repro_loader.ledger.identity import identify
from repro_loader.ledger.lessons import Course, fullest
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Table
from repro_loader.wording import counted, listed, percent

Lines = Iterator[tuple[str, str]]
_NAMED, _MOST_CLASSES = 3, 12


def overview_of(trace: Trace, scouts: Sequence[Trace]) -> list[tuple[str, str]]:
    """`scouts` are runs in which the first steps were followed to the loss."""
    identity = identify(trace, [])
    epochs = [Samples.of(identity, trace, epoch) for epoch in range(len(trace.epochs))]
    whole = Samples.of(identity, trace, 0, listed=True)
    lines = [*_stages(trace), *_tokens(scouts), ("named by", str(identity))]
    if identity.reliable and len(whole):
        lines += [*_commonest(whole), *_between_epochs(epochs)]
    return [*lines, *_shares(trace, epochs[0].table)]


def _stages(trace: Trace) -> Lines:
    fetched, drawn = (Table.of(trace, 0, View.FETCHED, listed=is_listed) for is_listed in (False, True))
    if sizes := [sum(loader.parts) for loader in fetched.loaders[:1] if loader.parts]:
        yield "source", counted(sizes[0], "sample")
    if INDEX in drawn.rows.columns:
        yield "drawn", f"{len(drawn)} in an epoch, {len(distinct(drawn.rows.columns[INDEX]))} of them different"
    part = "" if fetched.complete else ", before the run was cut short"
    if len(fetched):
        yield "fetched", f"{len(fetched)}{part}"
    rows = len(Table.of(trace, 0, View.ROWS)) or len(fetched)
    batches = listed(each.read for each in trace.epochs[0])
    yield "batched", f"{rows} in batches; for each rank that is {batches} of them{part}"


def _tokens(scouts: Sequence[Trace]) -> Lines:
    scout = fullest(scouts)
    if scout and (unused := [path for use in scout.of(FieldUse)[-1:] for path in use.fields]):
        yield "never used", listed(map(repr, unused))
    course = Course(scout, has_a_model=bool(scout.of(FieldUse))) if scout else None
    if not course or not course.sheets:
        return
    sheets = course.taught or course.sheets
    tokens, rows = sum(each.tokens.size for each in sheets), sum(len(each.tokens) for each in sheets)
    padding = percent(sum(int((~each.real).sum()) for each in sheets) / tokens)
    yield "given", f"{counted(tokens, 'token')} in the first {counted(rows, 'row')}, {padding} of them padding"
    if course.taught:
        share = percent(sum(int(each.trained.sum()) for each in sheets) / tokens)
        yield (
            "trained on",
            f"{share} of those, in {counted(sum(int(each.trained.any(1).sum()) for each in sheets), 'row')}",
        )


def _commonest(samples: Samples) -> Lines:
    tally = Tally.of(samples.names)
    order = [each for each in np.argsort(-tally.counts, kind="stable")[:_NAMED] if tally.counts[each] > 1]
    named = (f"{samples.label(int(tally.names[each]))} comes {tally.counts[each]} times" for each in order)
    repeats = f"{listed(named)}; {percent(samples.repeats / len(samples))} of an epoch are repeats"
    yield "commonest", repeats if order else "each comes once in an epoch"


def _between_epochs(epochs: list[Samples]) -> Lines:
    if len(epochs) < 2 or not len(epochs[1]):
        yield "next epoch", "there was none" if len(epochs) < 2 else "it is empty"
        return
    first, second = epochs[:2]
    change, one, other = diff(first.names, second.names), first.table.rows, second.table.rows
    paths = [path for path in one.fields if path in other.columns]
    changing = [
        repr(path or "the value") for path in paths if len(change.changed(one.columns[path], other.columns[path]))
    ]
    new = int((~among(second.names, first.names)).sum())
    order = "another order" if change.moved or new else "the same order"
    yield "next epoch", f"{order}; {new} not seen before; new values in {listed(changing) or 'no field'}"


def _shares(trace: Trace, table: Table) -> Lines:
    def worded(counts: Counter[str]) -> str:
        return ", ".join(f"{name}: {percent(count / counts.total())}" for name, count in counts.most_common())

    if mixture := declared_and_observed(trace):
        yield "sources", worded(Counter({str(name): count for name, count in mixture[1].counts.items()}))
    elif members := members_of(trace):
        yield "sources", worded(Counter(f"member {name}" for each in members for name in each))
    for path in table.rows.fields:
        column = table.rows.columns[path]
        values, firsts, counts = np.unique(column, return_index=True, return_counts=True)
        if len(values) <= min(_MOST_CLASSES, len(column) // 4):
            names = [table.rows.values(int(row))[path][:40] for row in firsts]
            yield f"field {path}".strip(), worded(Counter(dict(zip(names, counts.tolist(), strict=True))))
