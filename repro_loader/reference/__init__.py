"""Data-loading pieces to train with: a cure for each fault that the harness finds.

This package needs only torch, NumPy and filelock. The deliberately faulty twins are in ``reference.broken``.
"""

from ._datasets.mixture import Mixture
from ._datasets.packed_tokens import PackedTokens
from ._datasets.seeded import SeededDataset
from ._loaders.fixed_workers import FixedWorkerLoader, seed_worker
from ._loaders.prefetcher import Prefetcher
from ._loaders.run_once import DispatchPolicy, RunOnceLoader, broadcast, round_robin
from ._locks import LockedDataset, SharedLock
from ._packed_list import PackedList
from ._random.slots import SlotGenerators
from ._ranks import sync_random_seed
from ._samplers.distributed import DistributedSampler, ElasticSampler, MixedBatchDistributedSampler
from ._streams.seeded import SeededStream
from ._streams.sharding import ShardedStream, shard, shard_chunks

__all__ = [
    "DispatchPolicy",
    "DistributedSampler",
    "ElasticSampler",
    "FixedWorkerLoader",
    "LockedDataset",
    "MixedBatchDistributedSampler",
    "Mixture",
    "PackedList",
    "PackedTokens",
    "Prefetcher",
    "RunOnceLoader",
    "SeededDataset",
    "SeededStream",
    "ShardedStream",
    "SharedLock",
    "SlotGenerators",
    "broadcast",
    "round_robin",
    "seed_worker",
    "shard",
    "shard_chunks",
    "sync_random_seed",
]
