"""Guards for the loaders that are no ``DataLoader``, which frameworks therefore do not split over the ranks."""

from __future__ import annotations

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from .._frameworks import accelerate, running_loop
from .._parts import parts_of
from .._ranks import Replica
from .._streams.sharding import ShardedStream


def require_split_loader(loader: object) -> None:
    if not isinstance(loader, DataLoader) or accelerate.is_prepared(loader):
        return
    if isinstance(loader.dataset, IterableDataset):
        is_unsplit = running_loop().would_split_streams and not _is_split(loader.dataset)
    else:
        # A loader with a batch sampler of its own has an idle sequential one too.
        sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
        reads_all = isinstance(sampler, RandomSampler | SequentialSampler | Replica) and not _is_split(sampler)
        is_unsplit = reads_all and running_loop().would_split_samplers
    if is_unsplit:
        cure = "Give the loader a DistributedSampler or ShardedStream, or wrap the one that accelerator.prepare returns"
        raise _unsplit("Prefetcher", cure)


def require_split_source(source: object, stages: tuple[object, ...]) -> None:
    has_sharding_stage = any(getattr(stage, "func", stage) is ShardedStream for stage in stages)
    if running_loop().would_split_streams and not has_sharding_stage and not _is_split(source):
        cure = "Use ShardedStream as a stage or, if the source takes its rank's share, pass rank"
        raise _unsplit("RunOnceLoader", cure)


def _is_split(root: object) -> bool:
    # Hugging Face's split_dataset_by_node leaves the mark _distributed.
    return any(
        part.num_replicas > 1 if isinstance(part, Replica) else getattr(part, "__dict__", {}).get("_distributed")
        for part in parts_of(root)
    )


def _unsplit(piece: str, cure: str) -> RuntimeError:
    return RuntimeError(
        f"the framework does not shard a {piece} as it would a DataLoader, so every rank would read all the "
        f"data. {cure}"
    )
