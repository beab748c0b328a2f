"""A warning for the loaders that are no ``DataLoader``, which frameworks therefore do not split over the ranks."""

from __future__ import annotations

import warnings

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from . import _frameworks
from ._parts import parts_of
from ._sampler import ResumableSampler
from ._sharding import ShardedStream


def warn_if_prefetched_unsplit(loader: object) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__module__.startswith("accelerate."):
        return
    if not _frameworks.expects_to_split_loaders():
        return
    if isinstance(loader.dataset, IterableDataset):
        reads_everything = _stream_was_left_to_the_framework(loader.dataset)
    else:
        is_batched = loader.batch_sampler is not None
        # A loader with a batch sampler of its own has an idle sequential one too.
        sampler = getattr(loader.batch_sampler, "sampler", None) if is_batched else loader.sampler
        for_one_replica = isinstance(sampler, ResumableSampler) and sampler.num_replicas == 1
        reads_everything = for_one_replica or isinstance(sampler, RandomSampler | SequentialSampler)
    if reads_everything:
        _warn("Prefetcher", "Give the loader a DistributedSampler, or wrap the loader that accelerator.prepare returns")


def warn_if_run_once_unsplit(source: object, stages: tuple[object, ...]) -> None:
    has_sharding_stage = any(getattr(stage, "func", stage) is ShardedStream for stage in stages)
    if has_sharding_stage or not _frameworks.expects_to_split_loaders():
        return
    if _stream_was_left_to_the_framework(source):
        _warn("RunOnceLoader", "Use ShardedStream as a stage or, if the source takes its rank's share, pass rank")


def _stream_was_left_to_the_framework(stream: object) -> bool:
    # Lightning splits no stream, so its users expect to do that themselves.
    if _frameworks.lightning_trainer() is not None:
        return False
    return not any(isinstance(part, ShardedStream) and part.num_replicas > 1 for part in parts_of(stream))


def _warn(piece: str, cure: str) -> None:
    warnings.warn(
        f"the framework does not shard a {piece} as it would a DataLoader, so every rank may read all the data. {cure}",
        stacklevel=3,
    )
