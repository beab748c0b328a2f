"""Choose the unit of a pipeline: its samples, or its tokens where each run cuts the same text into other rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.text import Text
from repro_loader.ledger.alignment import Alignment, size_of
from repro_loader.ledger.diff import among, distinct
from repro_loader.ledger.identity import Identity
from repro_loader.ledger.table import Table
from repro_loader.ledger.tokens import Cutting, Tokens

_FEWEST_ALIGNED = 0.1  # of the tokens in rows that the reference lacks, for them to be its text cut anew
_MOST_EPOCHS = 3  # with such rows that are looked at


class Units(NamedTuple):
    cutting: Cutting | None  # how to read the text, where the runs have other rows of it than the reference
    are_tokens: bool  # those rows hold the reference's text, so a row names nothing


def units_of(identity: Identity, reference: Trace, alike: Sequence[Trace]) -> Units:
    if not (identity.doubt or is_named_by_its_text(identity, reference)):
        return Units(None, are_tokens=False)
    readings = filter(None, (Tokens.of(reference, 0, turned=turned) for turned in (False, True)))
    shares = [(_share_cut_anew(usual, [reference, *alike]), usual.cutting) for usual in readings]
    if not shares:
        return Units(None, are_tokens=False)
    share, cutting = max(shares, key=lambda each: math.inf if each[0] is None else each[0])
    if share is not None:
        return Units(cutting, are_tokens=share >= _FEWEST_ALIGNED)
    # Every run has the same rows. They name the samples, unless more than text is in them, or they were cut across.
    is_cut_across = cutting is not shares[0][1] and identity.view in (View.ROWS, View.BATCHES)
    return Units(cutting, are_tokens=True) if is_cut_across or not identity.reliable else Units(None, are_tokens=False)


def is_named_by_its_text(identity: Identity, reference: Trace) -> bool:
    """Tell whether nothing but its tokens tells one row from another."""
    path = next((each.text_field for each in reference.passes if each.text), "")
    # Collation may give the text another path, so a name that is all of the sample counts whatever it is called.
    is_all = not identity.fields or {*identity.fields} == {*Table.of(reference, 0, identity.view).rows.fields}
    is_in_the_name = is_all or any(name.startswith(path) for name in identity.fields)
    return not identity.is_exact and (is_in_the_name or identity.view is View.BATCHES)


def _share_cut_anew(usual: Tokens, runs: Sequence[Trace]) -> float | None:
    """Return how much of the rows that `usual` lacks is its text, or None if the runs have few such rows."""
    found = list(itertools.islice(_new_rows(usual, runs), _MOST_EPOCHS))
    if not found:
        return None
    rows, known = Text.joined(found), usual.one_pass() or usual
    if not len(rows):  # They are padding alone, which only a count of tokens leaves out.
        return 1
    return size_of(Alignment(known.text, rows, usual.cutting.k).shared_with_rare_text()) / len(rows)


def _new_rows(usual: Tokens, runs: Sequence[Trace]) -> Iterator[Text]:
    known = distinct(usual.row_names)
    for trace in runs:
        for entry in filter(None, (Tokens.of(trace, epoch, usual.cutting) for epoch in range(len(trace.epochs)))):
            # Rows of nothing but padding fill up a short share, and are no samples.
            is_new = ~among(entry.row_names, known) | (entry.text.lengths == 0)
            if is_new.sum() >= min(usual.batch * len(usual.sizes) + 1, len(is_new) / 2) > 0:
                yield entry.text.rows(is_new)
                break
