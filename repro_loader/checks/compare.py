"""Compare two runs: batch for batch where their ranks are the same, and otherwise sample by sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Blind, Statement, Violated
from repro_loader.history.events import Loader, PassOf
from repro_loader.history.passes import IN_THE_RANK, Pass, View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import Rows
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Table
from repro_loader.ledger.views import is_drawn_from
from repro_loader.settings.perturbations import Join, Perturbation, Rerun

# This rerun comes later than the planned one, so that a seed from a coarse clock has had time to change.
_CONFIRMATION = 2


@dataclass(frozen=True)
class Difference:
    place: str
    values: tuple[str, str]
    fields: tuple[str, ...] = ()  # all that differ; `values` are those of the first

    def lines(self, *labels: str) -> list[str]:
        heading = ", ".join([self.place, *(f"field {path!r}" if path else "value" for path in self.fields[:1])])
        return side_by_side(heading, self.values, labels)


def side_by_side(heading: str, values: Sequence[str], labels: Sequence[str]) -> list[str]:
    width = max(map(len, labels)) + 1
    return [heading, *(f"  {label + ':':<{width}} {value}" for label, value in zip(labels, values, strict=True))]


def row_difference(place: str, one: Rows, row: int, other: Rows, other_row: int) -> Difference:
    left, right = one.values(row), other.values(other_row)
    common = [path for path in one.fields if path in other.columns]
    paths = [path for path in common if one.columns[path][row] != other.columns[path][other_row]]
    paths += [path for path in {**left, **right} if path not in common and left.get(path) != right.get(path)]
    path = next(iter(paths), "")
    first, second = left.get(path, "(absent)"), right.get(path, "(absent)")
    if first == second:
        first, second = f"{first} with one digest", f"{second} with another"
    return Difference(place, (first, second), tuple(paths) or ("",))


def comparable_epochs(one: Trace, other: Trace) -> Iterator[int]:
    for epoch, both in enumerate(zip(one.epochs, other.epochs, strict=False)):
        # Where we have read more or less of the training data, an evaluation finds the generators in other states.
        if _trained_before(one, epoch) != _trained_before(other, epoch) and _uses_generators(one):
            return
        yield epoch
        # What workers had prefetched when we cut an epoch short depends on timing, and leaks into the next.
        is_cut_alike = not (one.workers or other.workers) and one.scenario.extent == other.scenario.extent
        if not is_cut_alike and not all(each.whole for passes in both for each in passes):
            return


def _trained_before(trace: Trace, epoch: int) -> int:
    counts = [each.trained_before for each in trace.of(PassOf) if each.rank == 0]
    return counts[epoch] if epoch < len(counts) else 0


def _uses_generators(trace: Trace) -> bool:
    return is_drawn_from(trace) or any(loader.shuffles_globally for loader in trace.of(Loader))


def batch_difference(one: Trace, other: Trace) -> Difference | None:
    """Return the first batch that differs between two runs on equally many ranks."""
    for epoch in comparable_epochs(one, other):
        for left, right in zip(one.epochs[epoch], other.epochs[epoch], strict=False):
            if difference := pass_difference(left, right):
                return difference
    return None


def pass_difference(left: Pass, right: Pass, *, skip: int = 0) -> Difference | None:
    """With `skip`, so many of the first batches of `right` are passed over."""
    where, length = f"rank {left.rank}, epoch {left.epoch}", min(left.read, right.read - skip)
    if length > 0:
        one, other = left.shares[View.BATCHES], right.shares[View.BATCHES]
        for step in np.flatnonzero(one.rows.contents()[:length] != other.rows.contents()[skip:][:length])[:1].tolist():
            worker = IN_THE_RANK if one.workers is None else one.workers[step]
            by = "" if worker == IN_THE_RANK else f" (worker {worker})"
            return row_difference(f"{where}, batch {step}{by}", one.rows, step, other.rows, step + skip)
    counts = left.read, right.read - skip
    if (counts[0] < counts[1] and left.whole) or (counts[1] < counts[0] and right.whole):
        return Difference(where, (_batches(counts[0], left), _batches(counts[1], right)))
    return None


def _batches(count: int, of: Pass) -> str:
    return f"{count} batches{'' if of.whole else ' or more'}"


def differing(evidence: Evidence, kind: type[Perturbation]) -> list[tuple[Trace, Trace, Difference]]:
    """Return `(base, variant, difference)` wherever such a perturbation has changed the batches."""
    return [(base, other, found) for base, other in evidence.pairs(kind) if (found := batch_difference(base, other))]


def is_repeatable(evidence: Evidence, trace: Trace) -> bool:
    rerun = evidence.ask(trace.scenario.plus(Rerun(_CONFIRMATION)))
    return bool(rerun and not batch_difference(trace, rerun))


def baseline_repeats(evidence: Evidence) -> bool | None:
    """Answer from the planned rerun, or return None if there is none. A group stands only if it changed nothing."""
    groups = [trace.scenario for trace in evidence.runs_with(Join)]
    if any(each.has(Rerun) and each.ranks == evidence.baseline.scenario.ranks for each in groups):
        return True
    rerun = evidence.ask(evidence.baseline.scenario.plus(Rerun()))
    return not batch_difference(evidence.baseline, rerun) if rerun else None


def blamed(evidence: Evidence, fact: Violated) -> Statement:
    """A factor is to blame for a difference only if the run without it, the fact's second, repeats."""
    if is_repeatable(evidence, fact.runs[1]):
        return fact
    return Blind(fact.name, "two runs differ, but a plain rerun could not show that they otherwise agree")


def contents_of(samples: Samples, trace: Trace) -> Rows:
    """Return a row for each name. It lacks contents where keys cannot be matched to them."""
    table = samples.table
    if samples.identity.view is not View.KEYS:
        return table.rows
    behind = (Table.of(trace, table.passes[0].epoch, view, passes=table.passes) for view in (View.FETCHED, View.ROWS))
    return next((each.rows for each in behind if len(each) == len(table) and _is_aligned(each, table)), table.rows)


def _is_aligned(contents: Table, keys: Table) -> bool:
    """Rows are cut from the batch that the keys are read from. Fetched samples may have been sorted on the way."""
    if contents.rows.widths or not contents.loaders:
        return True
    return all(each.direct and View.ROWS not in each.shares for each in keys.passes)
