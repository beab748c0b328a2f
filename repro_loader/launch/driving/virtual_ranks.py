"""Virtual ranks: one process builds a sampler once for each rank and lists its indices. Nothing is loaded.

They answer questions about the rank and the size. A target that communicates needs real ranks.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from repro_loader.history.events import Built, EpochStart, NeedsRealRanks, NextScenario
from repro_loader.launch.driving.failures import failure_of
from repro_loader.launch.driving.listing import Unlistable, list_epoch
from repro_loader.launch.targets.pipeline import Pipeline
from repro_loader.patching import Patches
from repro_loader.recording.context import emit, here
from repro_loader.recording.indices import Resolver
from repro_loader.recording.loading.loaders import declared_length, describe_loader
from repro_loader.settings.env import Skip
from repro_loader.settings.layout import Layout
from repro_loader.settings.limits import MAX_SWEPT
from repro_loader.settings.scenario import Scenario

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "new_", "recv", "reduce", "scatter", "send")
# A sampler that gives this many times its length, and more than a short one could, is taken for endless.
_MOST_LENGTHS, _LONGEST_SHORT_EPOCH = 64, 1 << 16

Build = Callable[[Scenario, Layout, int], Pipeline]


class _NotVirtual(BaseException):
    """It is no `Exception`, so that the pipeline's own handlers let it through."""


def run_virtually(scenarios: list[Scenario], build: Build) -> None:
    datasets: dict[Scenario, list[int]] = {}
    with Patches() as patches:
        _answer_for_ranks(patches)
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


def _list_indices(scenario: Scenario, build: Build, datasets: dict[Scenario, list[int]]) -> None:
    """`datasets` has the lengths that were seen so far, which no rank and no rank count may change."""
    layout = Layout.of(scenario)
    for here.rank in range(scenario.ranks):
        os.environ.update(layout.variables(here.rank))
        pipeline = build(scenario, layout, here.rank)
        sampler, resolver = pipeline.batches, None
        if here.rank == 0:
            emit(Built(pipeline.kind))
        if pipeline.kind != "sampler":
            loader = pipeline.batches
            if not pipeline.is_plain_loader or isinstance(loader.dataset, IterableDataset):
                raise _NotVirtual("it is neither a sampler nor a plain DataLoader over indices")
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            resolver = Resolver(loader.dataset)
            if datasets.setdefault(scenario.but(ranks=1, control=False), resolver.parts()) != resolver.parts():
                raise _NotVirtual("its dataset differs between ranks, so indices do not name samples")
            if here.rank == 0:
                emit(describe_loader(loader))
        for epoch in range(scenario.epochs):
            for part in pipeline.with_set_epoch():
                part.set_epoch(epoch)
            emit(EpochStart(epoch, declared := declared_length(sampler)))
            most_steps = MAX_SWEPT if declared is None else _MOST_LENGTHS * declared + _LONGEST_SHORT_EPOCH
            emit(list_epoch(epoch, iter(sampler), most_steps, resolver))
