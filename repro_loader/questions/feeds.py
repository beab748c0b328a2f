"""A feed is what one stream gave training in one run: its samples and batches as digests, and the step of each."""

from __future__ import annotations

from bisect import bisect_left

import msgspec
import numpy as np

from repro_loader.history.events import OptimizerStep, Step
from repro_loader.history.passes import Pass, View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, KEY, Column, Rows, column_of, scrambled
from repro_loader.ledger.views import views_of


class Part(msgspec.Struct):
    """One rank's epoch. Recordings store it, so a change to a field needs a new version of those."""

    rank: int
    whole: bool
    steps: Column  # of each batch
    sizes: Column  # of each batch
    batches: dict[str, Column]  # by field
    samples: dict[str, Column]
    order: Column | None = None  # all the indices of an epoch that was not read to its end
    # Readable values of the first samples and batches. They are the user's data, unlike the rest.
    shown: dict[int, dict[str, str]] = {}
    shown_batches: dict[int, dict[str, str]] = {}

    def __post_init__(self) -> None:
        lengths = {len(self.steps), len(self.sizes), *map(len, self.batches.values())}
        if len(lengths) > 1 or any(len(each) != self.sizes.sum() for each in self.samples.values()):
            raise ValueError("its columns differ in length")

    def first(self, batches: int) -> Part:
        if batches >= len(self.steps):
            return self
        samples = int(self.sizes[:batches].sum())
        return msgspec.structs.replace(
            self,
            whole=False,
            steps=self.steps[:batches],
            sizes=self.sizes[:batches],
            batches={path: each[:batches] for path, each in self.batches.items()},
            samples={path: each[:samples] for path, each in self.samples.items()},
        )


class Feed(msgspec.Struct):
    stream: str
    ranks: int
    workers: int
    view: View  # in which the samples were seen
    epochs: list[list[Part]]

    def without_values(self) -> Feed:
        epochs = [[msgspec.structs.replace(part, shown={}, shown_batches={}) for part in each] for each in self.epochs]
        return msgspec.structs.replace(self, epochs=epochs)


def steps_of(trace: Trace, rank: int) -> list[list[int]]:
    """Return for each epoch the optimizer step of each batch, from 1. With no optimizer, each batch is a step."""
    updates = [event.time for event in trace.of(OptimizerStep) if event.rank == rank]
    backward = [event.time for event in trace.of(Step) if event.rank == rank and event.backward]
    passes, steps, step, seen = [each[rank] for each in trace.epochs], [], 0, -1
    for each, following in zip(passes, [*passes[1:], None], strict=True):
        own = []
        for time in _times_of_use(each, following, backward):
            # Several optimizers may each step on one batch.
            step += not updates or bisect_left(updates, time) != seen
            seen = bisect_left(updates, time)
            own.append(step)
        steps.append(own)
        # The user's run takes the rest too.
        if own and not (each.whole or trace.stops_by_itself) and (length := each.steps or each.declared):
            step += round((length - len(own)) * len(set(own)) / len(own))
    return steps


def _times_of_use(each: Pass, following: Pass | None, backward: list[int]) -> list[int]:
    """A loop may read ahead, so a batch counts from its backward pass, where each has one."""
    times = [batch.time for batch in each.batches]
    end = following.batches[0].time if following and following.batches else float("inf")
    own = [time for time in backward if times and times[0] < time < end]
    return [*own, *times[len(own) :]] if 0 <= len(times) - len(own) <= 2 and own else times


def view_of(trace: Trace) -> View:
    is_a_sampler = trace.built.kind == "sampler"
    return View.KEYS if is_a_sampler else views_of(trace, [])[0]


def samples_of(each: Pass, view: View) -> tuple[Rows, Column]:
    """Return a pass's samples, with their keys if the user has named those, and how many each batch has."""
    if view not in each.shares:
        return Rows(0), column_of([0] * each.read)
    share, keys = each.shares[view], each.shares.get(View.KEYS)
    rows = Rows(share.rows.count, dict(share.rows.columns), {row: dict(own) for row, own in share.rows.shown.items()})
    if keys and keys.rows.count == rows.count:
        rows.columns[KEY] = keys.rows.columns[KEY]
        for row, values in keys.rows.shown.items():
            rows.shown.setdefault(row, {}).update(values)
    if len(share.sizes) == each.read:
        return rows, share.sizes
    # A wrapper has regrouped the samples, so their batches are only known roughly.
    return rows, np.diff(np.linspace(0, rows.count, each.read + 1).astype(np.int64))


def _digests(rows: Rows) -> dict[str, Column]:
    """A small number is its own digest, and must not be stored as it is."""
    return {path: each if path == INDEX else scrambled(each, "") for path, each in rows.columns.items()}


def feed_of(stream: str, trace: Trace) -> Feed:
    view, steps = view_of(trace), {rank: steps_of(trace, rank) for rank in range(trace.scenario.ranks)}

    def part(each: Pass) -> Part:
        rows, sizes = samples_of(each, view)
        batches = each.shares[View.BATCHES].rows if each.read else Rows(0)
        listed = each.listed_in(View.FETCHED)
        order = listed.rows.columns[INDEX] if listed and INDEX in rows.columns else None
        own = column_of(steps[each.rank][each.epoch])
        shown = {row: rows.values(row) for row in range(min(rows.count, max(rows.shown, default=0) + 1))}
        whole = each.whole or trace.stops_by_itself
        return Part(each.rank, whole, own, sizes, _digests(batches), _digests(rows), order, shown, batches.shown)

    epochs = [list(map(part, passes)) for passes in trace.epochs]
    return Feed(stream, trace.scenario.ranks, trace.scenario.workers, view, epochs)
