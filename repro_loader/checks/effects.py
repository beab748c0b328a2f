"""Find out what a generator's draws do, by running again with that generator alone reseeded."""

from __future__ import annotations

import enum
from collections import Counter

import numpy as np

from repro_loader.checks.compare import Samples, comparable_epochs, is_repeatable, pass_difference
from repro_loader.checks.evidence import Evidence
from repro_loader.samples.diff import diff
from repro_loader.samples.identity import Identity, is_telling
from repro_loader.trace.events import Fetch
from repro_loader.trace.rows import INDEX
from repro_loader.trace.trace import Trace


class Effect(enum.Enum):
    NONE = "nothing changes"
    ORDER = "the samples come in another order"
    SELECTION = "other samples come, in the order of their source"
    CONTENT = "the same samples have other contents"
    UNKNOWN = "something changes, but not in a way that can be told"


def effect_of(evidence: Evidence, trace: Trace, generator: str) -> Effect:
    fetches = trace.of(Fetch)
    # A generator that shuffles once and then augments must be left alone until the shuffle is done.
    uses = Counter(
        (fetch.pid, trace.epoch_of(fetch)) for fetch in fetches for draw in fetch.draws if draw.generator == generator
    )
    goes_on = max(uses.values(), default=0) > 1 and any(
        draw.generator == generator and not draw.fresh for fetch in fetches for draw in fetch.draws
    )
    nudged = evidence.ask(trace.scenario.but(experiment="late-nudge" if goes_on else "nudge", generator=generator))
    if not nudged or not nudged.epochs:
        return Effect.UNKNOWN
    for epoch in comparable_epochs(trace, nudged):
        if any(map(pass_difference, trace.epochs[epoch], nudged.epochs[epoch])):
            before, after = (Samples.of(evidence.identity, run, epoch) for run in (trace, nudged))
            alone = all(draw.generator == generator for fetch in fetches for draw in fetch.draws)
            effect = _classify(evidence.identity, before, after, alone=alone)
            return effect if effect is not Effect.CONTENT or is_repeatable(evidence, trace) else Effect.UNKNOWN
    return Effect.NONE


def _classify(identity: Identity, before: Samples, after: Samples, *, alone: bool) -> Effect:
    """`alone` says that no other generator is drawn from in a fetch."""
    change = diff(before.names, after.names)
    if np.array_equal(before.names, after.names):
        return Effect.CONTENT
    if identity.is_exact or (2 * len(change.kept) > len(after.names) and (identity.reliable or not change.surplus)):
        is_ascending = identity.fields == (INDEX,) and bool((before.names[1:] >= before.names[:-1]).all())
        is_thinned = len(change.kept) > before.table.batch and not change.moved
        return Effect.SELECTION if is_ascending or is_thinned else Effect.ORDER
    # The names themselves have changed. Other samples from further on in a large stream look just like new content.
    columns, whole = before.rows.columns, before.table.complete
    telling = [path for path in before.rows.fields if is_telling(columns[path]) and path in after.rows.columns]
    stays_in_place = any(np.array_equal(columns[path], after.rows.columns[path]) for path in telling)
    return Effect.CONTENT if (stays_in_place and (alone or whole)) or (alone and whole) else Effect.UNKNOWN
