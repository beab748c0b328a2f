"""The stream is split over the ranks, but each worker runs its own copy of `__iter__`, so two workers deliver every
sample twice. `ShardedStream` splits over both."""

from collections.abc import Iterator

from torch.utils.data import DataLoader, IterableDataset

from repro_loader import Env
from repro_loader.reference import ShardedStream

LINES = range(72)


class SplitByRank(IterableDataset[int]):
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size

    def __iter__(self) -> Iterator[int]:
        yield from LINES[self.rank :: self.world_size]


def broken(env: Env) -> DataLoader[int]:
    return DataLoader(SplitByRank(env.rank, env.world_size), batch_size=4, num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[int]:
    stream = ShardedStream(LINES, env.world_size, env.rank, batch_size=4)
    return DataLoader(stream, batch_size=4, num_workers=env.num_workers)
