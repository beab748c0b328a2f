"""Virtual ranks: one process builds a sampler once for each rank and lists its indices. Nothing is loaded.

They answer questions about the rank and the size. A target that communicates needs real ranks.
"""

from __future__ import annotations

import functools
import itertools
import os
import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

from repro_loader.history.events import Built, EpochStart, NeedsRealRanks, NextScenario, Requested
from repro_loader.launch.driving.failures import failure_of
from repro_loader.launch.driving.listing import Unlistable, list_epoch
from repro_loader.launch.targets.pipeline import Pipeline
from repro_loader.patching import Patches
from repro_loader.recording.contents import note_contents
from repro_loader.recording.context import emit, here
from repro_loader.recording.indices import Resolver
from repro_loader.recording.loading.loaders import declared_length, describe_loader
from repro_loader.recording.randomness.generators import watch
from repro_loader.settings.env import Skip
from repro_loader.settings.layout import Layout
from repro_loader.settings.limits import MAX_SWEPT
from repro_loader.settings.perturbations import Inspect
from repro_loader.settings.scenario import Scenario

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "new_", "recv", "reduce", "scatter", "send")
# A sampler that gives this many times its length, and more than a short one could, is taken for endless.
_MOST_LENGTHS, _LONGEST_SHORT_EPOCH = 64, 1 << 16

_RANKS_WITH_CONTENTS = 8
_KEPT_ORDERS = 4

Build = Callable[[Scenario, Layout, int], Pipeline]


class _NotVirtual(BaseException):
    """It is no `Exception`, so that the pipeline's own handlers let it through."""


def run_virtually(scenarios: list[Scenario], build: Build) -> None:
    datasets: dict[Scenario, list[int]] = {}
    with Patches() as patches:
        _answer_for_ranks(patches)
        _shuffle_once(patches)
        for scenario in scenarios:
            emit(NextScenario())
            try:
                _list_indices(scenario, build, datasets)
            except (_NotVirtual, Unlistable) as reason:
                emit(NeedsRealRanks(str(reason)))
                return
            except (Exception, Skip) as error:
                emit(failure_of(error, "build"))


def _answer_for_ranks(patches: Patches) -> None:
    def communicates(original: Any, *args: Any, **kwargs: Any) -> None:
        raise _NotVirtual(f"it calls torch.distributed.{original.__name__}")

    for module in (dist, dist.distributed_c10d):
        for name in [name for name in vars(dist.distributed_c10d) if name.startswith(_COLLECTIVES)]:
            if callable(getattr(module, name, None)) and name != "reduce_op":
                patches.wrap(module, name, communicates)
        patches.set(module, "get_rank", lambda group=None: int(os.environ["RANK"]))
        patches.set(module, "get_world_size", lambda group=None: int(os.environ["WORLD_SIZE"]))


def _shuffle_once(patches: Patches) -> None:
    """Each `DistributedSampler` shuffles the whole dataset to keep one stride of it, so the ranks share that work."""
    original: Any = DistributedSampler.__iter__

    @functools.lru_cache(_KEPT_ORDERS)
    def whole_order(size: int, total_size: int, **settings: Any) -> Any:
        alone = {"rank": 0, "num_replicas": 1, "num_samples": total_size, "total_size": total_size}
        return np.fromiter(original(SimpleNamespace(dataset=range(size), **alone, **settings)), np.int64)

    def share(sampler: Any) -> Any:
        if (size := len(sampler.dataset)) < _LONGEST_SHORT_EPOCH:
            return original(sampler)
        settings = {name: getattr(sampler, name) for name in ("shuffle", "seed", "epoch", "drop_last")}
        return iter(whole_order(size, sampler.total_size, **settings)[sampler.rank :: sampler.num_replicas].tolist())

    patches.set(DistributedSampler, "__iter__", share)


def _sampler_of(pipeline: Pipeline) -> Any:
    if pipeline.kind == "sampler" or not pipeline.is_plain_loader:
        return pipeline.batches
    return pipeline.batches.sampler if pipeline.batches.batch_sampler is None else pipeline.batches.batch_sampler


def _request(pipeline: Pipeline, epoch: int, number: int) -> list[Any]:
    """Return the sampler's item for this batch of this epoch, in a list that is empty if there is none."""
    for part in pipeline.with_set_epoch():
        part.set_epoch(epoch)
    return list(itertools.islice(_sampler_of(pipeline), number, number + 1))


def _go_to_batch(number: int, pipeline: Pipeline, resolver: Resolver | None, rebuild: Callable[[], Pipeline]) -> None:
    """Only a sampler that is a function of the epoch can be taken straight there. The first rank tries that."""
    if not (length := declared_length(_sampler_of(pipeline))):
        raise _NotVirtual("its sampler has no length")
    epoch, number = divmod(number, length)
    request = _request(pipeline, epoch, number)
    if here.rank == 0:
        is_as_long, used = declared_length(_sampler_of(pipeline)) == length, rebuild()
        for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            reseed(_MOST_LENGTHS)
        _request(used, 0, length)
        if not (request and is_as_long) or repr(_request(used, epoch, number)) != repr(request):
            raise _NotVirtual("its order depends on more than the epoch")
    listed = list_epoch(epoch, iter(request), 1, resolver).rows
    event = Requested(epoch, number, next(iter(listed.columns.values())).tolist())
    if resolver and request and here.rank < _RANKS_WITH_CONTENTS:
        loader, before = pipeline.batches, watch.states()
        indices = request[0] if loader.batch_sampler else None
        samples = loader.dataset[request[0]] if indices is None else [loader.dataset[each] for each in indices]
        note_contents(loader.collate_fn(samples), epoch, number, (loader.dataset, loader.collate_fn))
        event.has_draws = watch.states() != before
    emit(event)


def _list_indices(scenario: Scenario, build: Build, datasets: dict[Scenario, list[int]]) -> None:
    """`datasets` has the lengths that were seen so far, which no rank and no rank count may change."""
    layout = Layout.of(scenario)
    for here.rank in range(scenario.ranks):
        os.environ.update(layout.variables(here.rank))
        pipeline = build(scenario, layout, here.rank)
        sampler, resolver = _sampler_of(pipeline), None
        if here.rank == 0:
            emit(Built(pipeline.kind))
        if pipeline.kind != "sampler":
            loader = pipeline.batches
            if not pipeline.is_plain_loader or isinstance(loader.dataset, IterableDataset):
                raise _NotVirtual("it is neither a sampler nor a plain DataLoader over indices")
            resolver = Resolver(loader.dataset)
            if datasets.setdefault(scenario.but(ranks=1, control=False), resolver.parts()) != resolver.parts():
                raise _NotVirtual("its dataset differs between ranks, so indices do not name samples")
            if here.rank == 0:
                emit(describe_loader(loader))
        if inspection := scenario.get(Inspect):
            _go_to_batch(inspection.batches[0].batch, pipeline, resolver, lambda: build(scenario, layout, 0))
            continue
        for epoch in range(scenario.epochs):
            for part in pipeline.with_set_epoch():
                part.set_epoch(epoch)
            emit(EpochStart(epoch, declared := declared_length(sampler)))
            most_steps = MAX_SWEPT if declared is None else _MOST_LENGTHS * declared + _LONGEST_SHORT_EPOCH
            emit(list_epoch(epoch, iter(sampler), most_steps, resolver))
