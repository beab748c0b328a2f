"""The history that a run of a recipe would leave, made in this process from its real batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from repro_loader.history import events
from repro_loader.history.storage import History
from repro_loader.history.values.cutting import cut_into_columns, cut_into_rows
from repro_loader.history.values.digest import describe
from repro_loader.history.values.fields import Scope
from repro_loader.history.values.rows import INDEX, Rows, column_of
from repro_loader.history.values.text import TextFinder
from repro_loader.settings.scenario import Scenario

from .pipelines import collate, rows
from .recipes import Recipe


def history_of(recipe: Recipe, scenario: Scenario) -> History:
    happened = []
    for rank in range(scenario.ranks):
        for event in _events(recipe, scenario, rank):
            event.rank, event.time, event.thread = rank, len(happened), "MainThread"
            happened.append(event)
    return History(scenario, [*happened, events.Finished()])


def _in_batches(items: Iterator, size: int) -> Iterator[list]:
    return iter(lambda: list(itertools.islice(items, size)), [])


def _deliveries(recipe: Recipe, scenario: Scenario, rank: int, epoch: int) -> Iterator[tuple]:
    """Yield each batch's worker, its indices if it has any, and its samples."""
    workers = list(range(scenario.workers)) or [None]
    if recipe.source == "indexed":
        batches = _in_batches(iter(recipe.share(epoch, rank, scenario.ranks).tolist()), recipe.batch)
        yield from (
            (worker, own, list(map(recipe.tokens, own))) for worker, own in zip(itertools.cycle(workers), batches)
        )
        return
    streams = [rows(recipe, epoch, rank, scenario.ranks, worker or 0, len(workers)) for worker in workers]
    for turn in itertools.zip_longest(*(_in_batches(stream, recipe.batch) for stream in streams)):
        yield from ((worker, None, samples) for worker, samples in zip(workers, turn, strict=True) if samples)


def _with_resumes(recipe: Recipe, scenario: Scenario, rank: int, epoch: int) -> Iterator[tuple]:
    start = done = 0
    for point in (each.batch for each in scenario.resume_points if each.epoch == epoch):
        yield from itertools.islice(_deliveries(recipe, scenario, rank, epoch), start, start + point - done)
        start, done = recipe.resumed_at(start + point - done), point
    yield from itertools.islice(_deliveries(recipe, scenario, rank, epoch), start, None)


def _events(recipe: Recipe, scenario: Scenario, rank: int) -> Iterator[events.Event]:
    is_indexed, scope = recipe.source == "indexed", Scope()
    finder = TextFinder(scope, by_column=False, may_be_one_row=False, batch_size=recipe.batch)
    yield events.Built("loader", has_set_epoch=True, state="own" if recipe.resumes else "")
    for epoch in range(scenario.epochs):
        share = recipe.share(epoch, rank, scenario.ranks)
        yield events.EpochStart(epoch, -(-len(share) // recipe.batch) if is_indexed else None)
        source = {"size": recipe.size, "parts": [recipe.size]} if is_indexed else {"stream": True}
        yield events.Loader(workers=scenario.workers, start=scenario.start, batch_size=recipe.batch, **source)
        deliveries = _with_resumes(recipe, scenario, rank, epoch)
        for number, (worker, indices, samples) in enumerate(itertools.islice(deliveries, scenario.extent.last_batch)):
            fetched, batch = (
                Rows.of([describe(each, scope).fields for each in samples]),
                collate(recipe.layout, samples),
            )
            fetched.columns |= {INDEX: column_of(indices)} if indices else {}
            described = describe(batch, scope)
            yield events.Fetch(described.digest, fetched, number, 0, [], True, worker=worker)
            yield events.Yielded(described.digest)
            event = events.Batch(epoch, described.digest, described.fields, {}, described.volume)
            event.rows, event.columns = cut_into_rows(batch, scope, 0), cut_into_columns(batch, scope, 0)
            event.text, event.text_field = finder.read(batch), finder.path or ""
            yield event
        is_cut_short = next(deliveries, None) is not None
        if is_cut_short and is_indexed and scenario.extent.sweep and not scenario.resume_points:
            sizes = [len(share[start : start + recipe.batch]) for start in range(0, len(share), recipe.batch)]
            yield events.Listed(epoch, Rows(len(share), {INDEX: share.astype("uint32")}), column_of(sizes))
        yield events.EpochEnd(epoch, is_cut_short)
        if is_cut_short and not is_indexed:
            return
