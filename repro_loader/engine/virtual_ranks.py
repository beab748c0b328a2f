"""Virtual ranks: one process builds a sampler once for each rank and counts its indices. Nothing is loaded.

They answer questions about the rank and the size. A target that communicates needs real ranks.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import IterableDataset

from repro_loader.engine.failures import failure_of
from repro_loader.engine.pipeline import Pipeline
from repro_loader.probes.context import emit, heartbeat
from repro_loader.probes.indices import Resolver
from repro_loader.probes.loaders import declared_length
from repro_loader.probes.patching import Patches
from repro_loader.scenario.env import Skip
from repro_loader.scenario.limits import MAX_SWEPT
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import NeedsRealRanks, VirtualFailure, reader_name
from repro_loader.trace.shares import Shares, count_ids

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "new_", "recv", "reduce", "scatter", "send")
_CHUNK = 1 << 16
_REFERENCE_RANKS = (1, 2, 3, 4)

Build = Callable[[Scenario, int], Pipeline]


class _NotVirtual(BaseException):
    pass


def run_virtually(scenarios: list[Scenario], build: Build) -> None:
    references: dict[Scenario, list[Shares]] = {}
    with Patches() as patches:
        _answer_for_ranks(patches)
        for number, scenario in enumerate(scenarios):
            try:
                epochs = _list_indices(scenario, build)
            except _NotVirtual as reason:
                emit(NeedsRealRanks(str(reason)))
                return
            except (Exception, Skip) as error:
                failure = failure_of(error, "build")
                emit(VirtualFailure(number, failure.error, failure.kind == "skip", failure.traceback, failure.site))
                continue
            alone = scenario.but(ranks=1)
            if alone not in references:
                references = {alone: _reference(scenario, build) or epochs}
            for epoch, (ours, usual) in enumerate(zip(epochs, references[alone], strict=True)):
                emit(replace(count_ids(ours, usual, references[alone][0], epoch), example=number))


def _answer_for_ranks(patches: Patches) -> None:
    def communicates(original: Any, *args: Any, **kwargs: Any) -> None:
        raise _NotVirtual(f"it calls torch.distributed.{original.__name__}")

    for module in (dist, dist.distributed_c10d):
        for name in [name for name in vars(dist.distributed_c10d) if name.startswith(_COLLECTIVES)]:
            if callable(getattr(module, name, None)) and name != "reduce_op":
                patches.wrap(module, name, communicates)
        patches.set(module, "get_rank", lambda group=None: int(os.environ["RANK"]))
        patches.set(module, "get_world_size", lambda group=None: int(os.environ["WORLD_SIZE"]))


def _reference(scenario: Scenario, build: Build) -> list[Shares] | None:
    for ranks in (ranks for ranks in _REFERENCE_RANKS if ranks < scenario.ranks):
        try:
            return _list_indices(scenario.but(ranks=ranks), build)
        except (Exception, Skip, _NotVirtual):  # that count is judged when it is drawn itself
            continue
    return None


def _list_indices(scenario: Scenario, build: Build) -> list[Shares]:
    epochs = [Shares() for _ in range(scenario.epochs)]
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(scenario.ranks)))
    for rank in range(scenario.ranks):
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        pipeline = build(scenario, rank)
        for number, epoch in enumerate(epochs):
            for part in pipeline.with_set_epoch():
                part.set_epoch(number)
            _add_share(epoch, pipeline)
    return epochs


def _add_share(epoch: Shares, pipeline: Pipeline) -> None:
    sampler, resolver = pipeline.batches, None
    if pipeline.kind != "sampler":
        loader = pipeline.batches
        if not pipeline.is_plain_loader or isinstance(loader.dataset, IterableDataset):
            raise _NotVirtual("it is neither a sampler nor a plain DataLoader over indices")
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        resolver, size = Resolver(loader.dataset), declared_length(loader.dataset)
        if epoch.ids and size != epoch.size:
            raise _NotVirtual("its dataset differs between ranks, so indices do not name samples")
        epoch.size, epoch.members, epoch.drop_last = size, resolver.members(), loader.drop_last
    declared = declared_length(sampler)
    steps, parts = 0, [np.empty(0, np.int64)]
    for items in _chunks(iter(sampler)):
        steps += len(items)
        if steps > (MAX_SWEPT if declared is None else 64 * declared + _CHUNK):
            raise _NotVirtual("it is endless")
        if isinstance(items[0], list):
            epoch.batch = max(epoch.batch, *map(len, items))
            items = list(itertools.chain.from_iterable(items))
        parts.append(np.asarray(list(map(resolver.position, items)) if resolver and resolver.is_nested else items))
        if parts[-1].size and (parts[-1].ndim != 1 or parts[-1].dtype.kind not in "iu"):
            raise _NotVirtual("its items are not plain indices")
    epoch.ids[reader_name(len(epoch.ids), None)] = np.concatenate(parts).astype(np.int64, copy=False)
    epoch.steps.append(steps)
    epoch.declared.append(declared)


def _chunks(items: Iterator[Any]) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(items, _CHUNK)):
        heartbeat()
        yield chunk
