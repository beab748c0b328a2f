"""No few samples may come far more often than the counts of the others explain.

Weights make counts fall off by degrees, or lift a whole class. A wrong index, or rows that were never written, leave a
cliff between a few values and all the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from repro_loader.checks.check import CONTENT, FindingType, rule
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Held, Statements, Unexamined, Violated, part_of
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, Column, Rows
from repro_loader.ledger import chance
from repro_loader.ledger.diff import Tally, among, distinct
from repro_loader.ledger.identity import FEWEST_IDS, Identity
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Table
from repro_loader.wording import counted, listed, percent

_NAME = "dominant-sample"
_MOST_DOMINANT = 16
_FEW = 0.05  # of the different samples
_CLIFF = 4  # times the count of the next sample
_NOTABLE_SHARE = 0.03  # of the stream
_MOST_CLASSES = 32
_NAMED = 3


class _Naming(NamedTuple):
    """One way to tell the samples of all epochs apart."""

    names: Column
    population: int  # how many different ones there could be
    path: str | None = None  # the field, where that alone is looked at


@FindingType(
    _NAME,
    meaning="A few samples, or one blank value, fill far more of the stream than the others' counts explain.",
    fix="Give a weighted sampler one weight for each sample, and draw only from rows that have been written. "
    "Leave empty or placeholder samples out of the data.",
    severity="warning",
    suspects=("sampler", *CONTENT),
)
@rule(by_loader=True)
def judge(evidence: Evidence) -> Statements:
    if evidence.plain and evidence.baseline.has_batches:
        yield from evidence.once(_judge, _finest(evidence.identity, evidence.baseline), evidence.baseline)


def _finest(identity: Identity, trace: Trace) -> Identity:
    """So many equal rows may be the very reason that whole batches are taken for the samples.

    Rows of single numbers, or of one field, are more likely the tokens or channels of one sample.
    """
    if identity.view is not View.BATCHES:
        return identity
    rows = Table.of(trace, 0, View.ROWS).rows
    return Identity(View.ROWS) if len(rows.fields) > 1 and _arrays_in(rows) else identity


def _arrays_in(rows: Rows) -> list[str]:
    return [path for path, shown in rows.shown.get(0, {}).items() if "[" in shown and path in rows.columns]


def _judge(identity: Identity, trace: Trace) -> Statements:
    epochs = Samples.by_epoch(identity, trace)
    rows = Rows.joined(each.table.rows for each in epochs)
    yield Unexamined(_NAME, "there are too few different samples for any to stand out", applies=False)
    for naming in _namings(identity, epochs[0], rows):
        if naming.population < FEWEST_IDS:
            continue
        yield Held(_NAME, part_of([trace]))
        dominant = _above_the_cliff(Tally.of(naming.names), naming.population, len(epochs) * epochs[0].tail)
        is_dominant = among(naming.names, dominant)
        if len(dominant) and not _is_a_class(rows, is_dominant):
            yield _violation(trace, rows, naming, dominant, float(is_dominant.mean()))
            return


def _namings(identity: Identity, first: Samples, rows: Rows) -> Iterator[_Naming]:
    if identity.is_exact:
        names = rows.columns[identity.fields[0]]
        # Samples that never come count too, where the sampler repeats others in their place.
        yield _Naming(names, max(len(distinct(names)), (first.dataset_size or 0) if first.repeats else 0))
    if rows.has_contents:
        yield _Naming(rows.contents(), len(distinct(rows.contents())))
    # By custom the first array is the model's input. A later one, such as a mask, may well be blank.
    for path in _arrays_in(rows)[:1]:
        yield _Naming(rows.columns[path], len(distinct(rows.columns[path])), path)


def _above_the_cliff(tally: Tally, population: int, padding: int) -> Column:
    """Return the commonest names, if the next is far rarer. Up to `padding` deliveries may fill up batches."""
    order = np.argsort(-tally.counts, kind="stable")[: _MOST_DOMINANT + 1]
    counts = [*tally.counts[order].tolist(), 0]
    for size in range(1, min(len(order), _MOST_DOMINANT, max(1, int(_FEW * population))) + 1):
        least, following, together = counts[size - 1], counts[size], sum(counts[:size])
        is_a_cliff = least >= _CLIFF * following and chance.too_many(least, least + following, 1 / 2, _MOST_DOMINANT)
        if is_a_cliff and together > max(padding, _NOTABLE_SHARE * tally.counts.sum()):
            return tally.names[order[:size]]
    return tally.names[:0]


def _is_a_class(rows: Rows, is_dominant: Column) -> bool:
    """Tell whether they have labels of their own, and come about as often as each other class, as balancing has it."""
    for path in rows.fields if not is_dominant.all() else ():
        classes, own = Tally.of(rows.columns[path]), rows.columns[path][is_dominant]
        is_apart = not among(rows.columns[path][~is_dominant], own).any()
        is_balanced = classes.counts.max() < _CLIFF * classes.counts.min()
        if len(classes.names) <= _MOST_CLASSES and is_apart and is_balanced:
            return True
    return False


def _violation(trace: Trace, rows: Rows, naming: _Naming, dominant: Column, share: float) -> Violated:
    tally, witness = Tally.of(naming.names), []
    for name in dominant[:_NAMED]:
        places = np.flatnonzero(naming.names == name).tolist()
        row = next((row for row in places if row in rows.shown), places[0])
        is_by_index = naming.names is rows.columns.get(INDEX)
        values = [rows.values(row)[naming.path]] if naming.path is not None else rows.values(row).values()
        witness.append(f"{f'sample {name}' if is_by_index else listed(values, _NAMED)} comes {len(places)} times")
    others = tally.counts[~among(tally.names, dominant)]
    most = f" more than {counted(int(others.max()), 'time')}" if len(others) else ""
    witness.append(f"no other comes{most}")
    noun, where = ("value", f" of field {naming.path!r}") if naming.path else ("sample", "")
    message = f"{percent(share)} of the stream is made up of {counted(len(dominant), noun)}{where}."
    return Violated(_NAME, message, [trace], witness)
