"""What names a sample. This is decided once for a pipeline, and every comparison of samples uses the answer.

A name must be the same whenever a sample is delivered, and differ between samples. The candidates, in order, are the
user's key, the dataset's index, and those fields that are neither random nor particular to a reader. The baseline,
which is the smallest run, proposes a candidate, and the other runs can only refute it. If none is left, samples are
only counted.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, KEY, Column, Rows, concatenated, readable, scrambled
from repro_loader.ledger.diff import among, diff, distinct, pass_length, repeats_in, until_repeat
from repro_loader.ledger.table import Table
from repro_loader.ledger.views import is_drawn_from, views_of
from repro_loader.wording import listed

PASS_A_KEY = "pass key= to say where the samples' ids are"
_COUNTS_ALONE = f"nothing tells the samples apart, and equal counts prove nothing; {PASS_A_KEY}"
_SEVERAL_LOADERS = f"each batch joins the samples of several loaders; check each alone, or {PASS_A_KEY}"
# Beside random fields, a field that cycles through fewer values than this is more likely a label than an id.
FEWEST_IDS = 16
# However large the batches, a field names nothing if more than this share of its values are new in another epoch.
_MOST_NEW = 0.75
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Identity:
    view: View
    # KEY, INDEX, or the fewest fields that tell samples apart. With none, all the contents name a sample.
    fields: tuple[str, ...] = ()
    stable: tuple[str, ...] = ()  # every field that is the same whenever a sample is delivered
    reliable: bool = True  # otherwise a sample may come again under another name, and only counts can be compared
    doubt: str = ""  # why a fault might not show in the names

    @property
    def is_exact(self) -> bool:
        """Whether equal names mean one sample, rather than samples with equal contents."""
        return self.fields in ((KEY,), (INDEX,))

    def names(self, table: Table) -> Column:
        return _names(table.rows, self.fields)

    def label(self, table: Table, row: int) -> str:
        """Return what a witness calls the sample in this row."""
        values = table.rows.values(row)
        if self.is_exact:
            return values.get(KEY) or readable(int(table.rows.columns[self.fields[0]][row]))
        values = {path: values[path] for path in self.fields if path in values} or values
        text = ", ".join(f"{path}={value}" if path and not path.isdigit() else value for path, value in values.items())
        if len(text) > _LONGEST_LABEL:
            return f"({text[:_LONGEST_LABEL]}...)"
        return text if len(values) == 1 else f"({text})"

    def __str__(self) -> str:
        if not self.reliable:
            return "nothing that stays the same, so only counts were compared"
        if self.is_exact:
            return "their key" if self.fields == (KEY,) else "their index in the dataset"
        paths = [repr(path) for path in self.fields if path]
        noun = "fields" if len(paths) > 1 else "field"
        what = f"their {noun} {listed(paths)}" if paths else "their contents"
        return f"{what}, with each batch cut into rows" if self.view in (View.ROWS, View.COLUMNS) else what


def _names(rows: Rows, fields: Sequence[str]) -> Column:
    if len(fields) == 1 and fields[0] in rows.columns:
        return rows.columns[fields[0]]
    return rows.combined(fields) if fields else rows.contents()


def is_telling(names: Column) -> bool:
    """Labels and flags are shared by many samples, so a fault that swaps two of those would not show."""
    return 2 * len(distinct(names)) >= len(names) > 0


def identify(baseline: Trace, alike: Sequence[Trace], others: Sequence[Trace] = ()) -> Identity:
    """The runs in `alike` have the baseline's data. Those in `others` may not, as where ranks are seeded apart."""
    views = [_Sightings(view, baseline, alike, others) for view in views_of(baseline, [*alike, *others])]
    if any(View.KEYS in each.shares or each.listed_in(View.KEYS) for each in baseline.passes):
        # Keys are read from batches, so in an epoch that is too long to load only the indices reach the end.
        is_listed = any(each.listed_in(View.FETCHED) for each in baseline.passes)
        return (is_listed and _by_index(views[0])) or Identity(View.KEYS, (KEY,))
    # A value with a field that has no axis, such as its id, is one sample if it recurs whole.
    if views[0].view is View.ROWS and (whole := _as_single_samples(baseline, alike)):
        return whole
    weaker = []
    for sightings in views:
        found = _by_index(sightings) or _by_fields(sightings)
        if found and not found.doubt:
            joined = sightings.first.datasets > 1 and not all(each.direct for each in baseline.passes)
            return dataclasses.replace(found, doubt=_SEVERAL_LOADERS) if joined else found
        if found:
            weaker.append(found)
    if weaker:
        return weaker[0]
    # A value that was cut into its tokens has more or fewer rows by chance, so counts must differ in every view.
    agreeing = [each for each in views if len({len(table) for table in each.tables() if table.complete}) == 1]
    return Identity((agreeing or views)[0].view, reliable=False, doubt=_COUNTS_ALONE)


@dataclass
class _Sightings:
    """Every epoch of the runs, in one view."""

    view: View
    baseline: Trace
    alike: Sequence[Trace]
    others: Sequence[Trace] = ()

    def of(self, *traces: Trace) -> Iterator[Table]:
        tables = (Table.of(trace, epoch, self.view) for trace in traces for epoch in range(len(trace.epochs)))
        return (table for table in tables if len(table))

    def tables(self) -> Iterator[Table]:
        return self.of(self.baseline, *self.alike)

    @functools.cached_property
    def first(self) -> Table:
        return next(self.of(self.baseline), None) or Table.of(self.baseline, 0, self.view)

    @functools.cached_property
    def has_draws(self) -> bool:
        return any(map(is_drawn_from, (self.baseline, *self.alike)))

    def recurs(self, fields: Sequence[str], *traces: Trace) -> bool:
        """Tell whether these runs deliver only values that the baseline's first epoch has, or may have dropped."""
        known = distinct(_names(self.first.rows, fields))
        most_new = min(self.first.tail - 1, int(_MOST_NEW * len(self.first)))
        return all(len(diff(known, _names(table.rows, fields)).new) <= most_new for table in self.of(*traces))


def _as_single_samples(baseline: Trace, alike: Sequence[Trace]) -> Identity | None:
    whole, cut = (_Sightings(view, baseline, alike) for view in (View.BATCHES, View.ROWS))
    scalars = [path for path in whole.first.rows.fields if not any(path.startswith(f) for f in cut.first.rows.fields)]
    if scalars and whole.first.complete and whole.recurs((), baseline, *alike):
        found = _by_fields(whole)
        return found if found and not found.doubt else None
    return None


# By index


def _by_index(sightings: _Sightings) -> Identity | None:
    runs = (sightings.baseline, *sightings.alike, *sightings.others)
    if sightings.view is not View.FETCHED or sightings.first.datasets > 1:
        return None
    layouts = {tuple(loader.parts) for trace in runs for loader in trace.loaders_in(0)}
    if len(layouts) > 1 or any(INDEX not in table.rows.columns for table in sightings.of(*runs)):
        return None
    stable = [path for path in sightings.first.rows.fields if _follows_the_index(sightings, path)]
    if stable and any(_contradicts_the_index(sightings, table, stable) for table in sightings.of(*runs)):
        return None
    if not stable and (_ranks_number_their_own(sightings.first) or _reshuffles_itself(sightings)):
        return None
    return Identity(View.FETCHED, (INDEX,), tuple(stable))


def _follows_the_index(sightings: _Sightings, path: str) -> bool:
    """Tell whether the first rank gets one value for each index, in every epoch and with any workers."""
    runs = [each for each in sightings.alike if each.scenario.ranks == sightings.baseline.scenario.ranks]
    shares = [table.shares[0].rows for table in sightings.of(sightings.baseline, *runs)]
    if not all(path in rows.columns and INDEX in rows.columns for rows in shares):
        return False
    indices = concatenated(rows.columns[INDEX] for rows in shares)
    return len(distinct(concatenated(rows.combined([INDEX, path]) for rows in shares))) == len(distinct(indices))


def _contradicts_the_index(sightings: _Sightings, table: Table, stable: list[str]) -> bool:
    """Ranks may have shuffled or chosen their datasets differently, so that one index means several samples."""
    first = sightings.first.shares[0].rows
    if INDEX not in first.columns:
        return True
    indices, contents = table.rows.columns[INDEX], table.rows.combined(stable)
    known_contents = first.combined(stable)
    pairs, known_pairs = contents + scrambled(indices, INDEX), known_contents + scrambled(first.columns[INDEX], INDEX)
    differs = among(indices, first.columns[INDEX]) & ~among(pairs, known_pairs)
    if (differs & among(contents, known_contents)).any():  # a known sample has moved to another index
        return True
    if sightings.has_draws:  # the other contents may be noise that follows the rank
        return False
    if not sightings.first.complete and differs.any() and not _some_field_agrees(first, table.rows, stable):
        return True
    return len(distinct(pairs)) - len(distinct(indices)) >= table.tail


def _some_field_agrees(first: Rows, rows: Rows, stable: list[str]) -> bool:
    indices = diff(first.columns[INDEX], rows.columns[INDEX])
    varying = (path for path in stable if path in rows.columns and len(distinct(first.columns[path])) > 1)
    return any(not len(indices.changed(first.columns[path], rows.columns[path])) for path in varying)


def _reshuffles_itself(sightings: _Sightings) -> bool:
    """With no draws to change them, contents that come again under other indices have been moved within the dataset."""
    first, later = sightings.first, list(sightings.of(sightings.baseline))[1:]
    if sightings.has_draws or not later or not first.complete or not first.rows.has_contents:
        return False
    fields = first.rows.fields
    contents, pairs = first.rows.combined(fields), first.rows.combined([INDEX, *fields])
    moved = [
        among(table.rows.combined(fields), contents) & ~among(table.rows.combined([INDEX, *fields]), pairs)
        for table in later
    ]
    return len(distinct(contents)) >= FEWEST_IDS and all(2 * each.sum() > len(each) for each in moved)


def _ranks_number_their_own(first: Table) -> bool:
    size = max((sum(loader.parts) for loader in first.loaders), default=0)
    return len(first.passes) > 1 and len(first) >= len(first.passes) * size > 0


# By fields


def _by_fields(sightings: _Sightings) -> Identity | None:
    first = sightings.first
    if not first.rows.has_contents:
        return None
    if not first.complete:
        return _in_a_prefix(sightings)
    runs, ranked = (sightings.baseline, *sightings.alike), _ranked_fields(sightings)
    stable = _gathered(ranked, lambda fields: sightings.recurs(fields, *runs))
    fields = _gathered(stable, lambda fields: repeats_in(first.rows.combined(fields)) < _repeats(first, fields[:-1]))
    if fields and is_telling(first.rows.combined(fields)) and not _hides_own_data(sightings, fields, stable):
        return Identity(sightings.view, tuple(fields), tuple(stable))
    if not sightings.recurs((), sightings.baseline):
        return _in_parts(sightings, ranked)
    recurs, telling = sightings.recurs((), *runs), is_telling(first.rows.contents())
    # With no draws to explain them, values that the baseline lacks are other samples, each of them due once.
    are_others = not (sightings.has_draws or sightings.view is View.BATCHES or first.rows.padded_fields)
    if telling and (recurs or are_others):
        return Identity(sightings.view, (), tuple(first.rows.fields))
    if recurs and not sightings.has_draws:
        return Identity(sightings.view, doubt=f"most samples are equal to others; {PASS_A_KEY}")
    return None


def _in_parts(sightings: _Sightings, candidates: list[str]) -> Identity | None:
    """Each epoch may be another part of the data, as where each worker stops after so many batches.

    A field that comes again in the next epoch is no noise. If a far larger epoch still has no repeat in it, then that
    holds more of the data, and no copies.
    """
    first, later = sightings.first, list(sightings.of(sightings.baseline))[1:]
    if not later:
        return None
    larger = [table for table in sightings.of(*sightings.alike) if 2 * len(table) > 3 * len(first)]
    for path in candidates:
        values, again = first.rows.columns[path], _names(later[0].rows, [path])
        is_part = among(values, again).mean() > 1 - _MOST_NEW and not sightings.recurs([path], sightings.baseline)
        if is_part and any(not repeats_in(_names(table.rows, [path])) for table in larger):
            return Identity(sightings.view, (path,), (path,))
    return None


def _repeats(table: Table, fields: Sequence[str]) -> int:
    """With no field at all, more than any field could give."""
    return repeats_in(table.rows.combined(fields)) if fields else len(table)


def _gathered(candidates: Sequence[str], accepts: Callable[[list[str]], bool]) -> list[str]:
    kept: list[str] = []
    for path in candidates:
        if accepts([*kept, path]):
            kept.append(path)
    return kept


def _ranked_fields(sightings: _Sightings) -> list[str]:
    """Put the likeliest id first. A counter of steps looks like one, but stays in place or repeats on other readers."""
    first, epochs = sightings.first.rows, [table.rows for table in sightings.of(sightings.baseline)]
    if len(first.fields) < 2:
        return first.fields
    elsewhere = dict.fromkeys(first.fields, 0)
    for table in sightings.of(*sightings.alike):
        for path in first.fields:
            elsewhere[path] += len(distinct(_names(table.rows, [path])))

    def likeness_to_an_id(path: str) -> tuple[int, bool, int]:
        moves = any(not np.array_equal(first.columns[path], _names(rows, [path])) for rows in epochs)
        return len(distinct(first.columns[path])), moves, elsewhere[path]

    return sorted(first.fields, key=likeness_to_an_id, reverse=True)


def _hides_own_data(sightings: _Sightings, fields: list[str], stable: list[str]) -> bool:
    """Tell whether readers each number data of their own from 0, so that equal numbers are different samples."""
    first = sightings.first.rows
    unstable = [path for path in first.fields if path not in stable and is_telling(first.columns[path])]
    own = [path for path in unstable if not sightings.recurs([path], *sightings.alike)]
    if sightings.has_draws or not own or not sightings.recurs(own, sightings.baseline):
        return False
    return any(
        repeats_in(table.rows.combined(fields)) - repeats_in(table.rows.combined(own)) >= table.tail
        for table in sightings.of(*sightings.alike)
    )


def _in_a_prefix(sightings: _Sightings) -> Identity | None:
    """Without a second epoch to compare, every field counts unless it is plainly noise or the name of a reader."""
    first, tables = sightings.first.rows, list(sightings.of(*sightings.alike))

    def is_noise(path: str) -> bool:
        values = first.columns[path]
        strange = (not among(_names(table.rows, [path]), values).any() for table in tables)
        return sightings.has_draws and is_telling(values) and (any(strange) or _cycles_elsewhere(first, path))

    fields = [path for path in first.fields if len(distinct(first.columns[path])) > 1 and not is_noise(path)]
    names = _names(first, fields)
    different = len(distinct(names))
    cycle = different if different >= FEWEST_IDS and pass_length(names) else until_repeat(names)
    lost_some = different < len(distinct(first.contents()))
    is_cycle = cycle >= (FEWEST_IDS if lost_some else 2) and 2 * cycle > different
    if not is_telling(names) and not is_cycle:
        return None
    if not fields and any(map(is_noise, first.fields)):
        return None
    return Identity(sightings.view, tuple(fields), tuple(fields))


def _cycles_elsewhere(rows: Rows, path: str) -> bool:
    """Tell whether another field shows that the samples have come again, while this one has not."""
    others = [(len(distinct(rows.columns[other])), rows.columns[other]) for other in rows.fields if other != path]
    return any(FEWEST_IDS <= ids == until_repeat(column) and 2 * ids <= rows.count for ids, column in others)
