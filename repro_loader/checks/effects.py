"""Find out what a generator's draws do, by running again with that generator alone reseeded."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from repro_loader.checks.compare import BATCH, INDEX, KEY, SAMPLE, Columns, columns, comparable_epochs, pass_difference
from repro_loader.checks.determinism import is_repeatable
from repro_loader.checks.evidence import Evidence
from repro_loader.trace.events import Fetch
from repro_loader.trace.trace import Trace


class Effect(NamedTuple):
    kind: Literal["none", "order", "selection", "content", "unknown"]
    column: str = ""  # for "order": the column in which samples were seen to move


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
    if nudged is None or not nudged.epochs:
        return Effect("unknown")
    epochs = [(trace.epochs[epoch], nudged.epochs[epoch]) for epoch in comparable_epochs(trace, nudged)]
    changed = [pair for pair in epochs if any(pass_difference(a, b, "ab") for a, b in zip(*pair, strict=True))]
    if not changed:
        return Effect("none")
    alone = all(draw.generator == generator for fetch in fetches for draw in fetch.draws)
    effect = _classify(columns(changed[0][0]), columns(changed[0][1]), alone, trace.truncated)
    return effect if effect.kind != "content" or is_repeatable(evidence, trace) else Effect("unknown")


def _classify(before: Columns, after: Columns, alone: bool, truncated: bool) -> Effect:
    """`alone` says that no other generator is drawn from in a fetch."""
    shared = [name for name in before if name in after]
    if ids := next((name for name in (KEY, INDEX) if name in shared), None):
        return Effect("content") if before[ids] == after[ids] else _movement(ids, before, after)
    whole = SAMPLE if SAMPLE in shared else BATCH
    if whole in shared and before[whole] != after[whole] and Counter(before[whole]) == Counter(after[whole]):
        return Effect("order", whole)
    telling = [name for name in shared if name != BATCH and 4 * len(set(before[name])) >= len(before[name])]
    telling.sort(key=lambda name: -len(set(before[name])))
    for name in telling:
        known = set(before[name])
        changed = [new for old, new in zip(before[name], after[name], strict=False) if old != new]
        # A field that names the samples keeps its values when they move; noise gets new ones.
        if (
            changed
            and 2 * sum(value in known for value in changed) >= len(changed)
            and _names_samples(name, before, after)
        ):
            return _movement(name, before, after)
    anchored = any(before[name] == after[name] for name in telling)
    # Other samples from further on in a large stream look just like new content.
    return Effect("content" if (anchored and (alone or not truncated)) or (alone and not truncated) else "unknown")


def _names_samples(name: str, before: Columns, after: Columns) -> bool:
    """A field with few values, such as an angle, only seems to move if a more telling one has stayed in place."""
    distinct = len(set(before[name]))
    return not any(len(set(values)) > distinct and values == after.get(other) for other, values in before.items())


def _movement(name: str, before: Columns, after: Columns) -> Effect:
    common = set(before[name]) & set(after[name])
    ours, theirs = ([value for value in table[name] if value in common] for table in (before, after))
    ascending = name == INDEX and before[name] == sorted(before[name])  # type: ignore[type-var]
    return Effect("selection" if ascending or (ours == theirs and len(common) > 3) else "order", name)
