"""Hold the reference against the user's `source`. The other runs are held against the reference as always."""

from __future__ import annotations

import numpy as np

from repro_loader.errors import UsageError
from repro_loader.history.events import Source
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, Column, Rows
from repro_loader.ledger.account import UNREAD, Account, Bounds, Entry
from repro_loader.ledger.alignment import Alignment, Span
from repro_loader.ledger.contract import with_slack
from repro_loader.ledger.diff import among, distinct
from repro_loader.ledger.identity import Identity, is_telling
from repro_loader.ledger.ledger import Ledger
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.tokens import Tokens
from repro_loader.wording import listed

_MOST_FOREIGN = 0.9  # of the delivered tokens, for the source to be theirs
_NAMED = 8


def account_against(reading: Trace, ledger: Ledger) -> Account:
    """Return what the first epoch loses of the source that a run has read."""
    got: Entry
    source = reading.of(Source)[0]
    if texts := _texts(source, ledger):
        got, due = texts
        account = got.against(due)
    else:
        got, account = _of_samples(source, ledger.reference)
    # One reader with no last batch to drop has no reason to lose a sample.
    may_drop = got.noise or got.table.may_have_dropped or len(got.table.passes) > 1
    account = with_slack(account, got, ledger.policy if may_drop else "exact")
    return account if got.closed else account.but(lost=Bounds(0, account.lost.high, UNREAD))


def _texts(source: Source, ledger: Ledger) -> tuple[Tokens, Tokens] | None:
    if source.text is None or not (got := Tokens.of(ledger.reference, 0, ledger.cutting)):
        return None
    due = got.as_source(source.text)
    may_be_ids = source.is_flat and len(distinct(due.text.tokens)) == len(due) == source.rows.count
    if may_be_ids and (ledger.identity.is_exact or Alignment(due.text, got.text, 1).foreign.mean() > 1 / 2):
        return None
    if got.aligned_with(due).foreign.mean() > _MOST_FOREIGN:
        raise UsageError(
            f"source: its tokens do not match the data, whose first row has {got.quote(Span(0, _NAMED))}; "
            "give the documents after tokenizing, as the pipeline reads them"
        )
    return (got if got.closed else got.one_pass() or got), due


def _columns(rows: Rows) -> list[Column]:
    """An index is no evidence, since it counts only what the dataset has kept."""
    own = [column for path, column in rows.columns.items() if path != INDEX]
    return [*own, rows.contents()] if rows.has_contents else own


def _of_samples(source: Source, reference: Trace) -> tuple[Samples, Account]:
    """Samples are known by whichever of their fields the delivered ones have kept."""
    entries = [Samples.of(Identity(view), reference, 0) for view in View]
    matches = [
        (int(among(distinct(delivered), due).sum()), due, delivered, entry)
        for due in filter(is_telling, _columns(source.rows))
        for entry in filter(len, entries)
        for delivered in _columns(entry.table.rows)
        if 2 * among(delivered, due).sum() >= len(delivered)
    ]
    if not matches:
        first = listed(source.rows.values(0).values(), 3)
        raise UsageError(f"source: its samples, such as {first}, match no field of those that are delivered")
    _, due, delivered, entry = max(matches, key=lambda match: match[0])
    lost = np.flatnonzero(~among(due, delivered)).tolist()
    gaps = [f"never delivered: numbers {listed(map(str, lost), _NAMED)}"]
    return entry, Account(source.rows.count, Bounds.exactly(len(lost)), gaps=gaps.copy)
