"""The axes of the grid, and the pipelines as a user would write them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from repro_loader import reference as ref

SIZE, BATCH, EPOCHS = 16, 2, 3
# Checkpoints are from the second epoch, since epoch 0 is what a piece gives when it is told nothing.
SAVED_EPOCH, SAVED_STEPS, STEPS_TO_A_BREAK = 1, 2, 2

LOOPS = ("plain loop", "torchdata", "Lightning", "Fabric", "accelerate", "Trainer")
UNBROKEN, BREAK, EVALUATION, SEVERAL, MID_EPOCH, EPOCH_END, MORE_RANKS = EVENTS = (
    "unbroken",
    "early break",
    "evaluation",
    "several loaders",
    "resume in mid-epoch",
    "resume at the end",
    "resume on more ranks",
)
WORKERS: dict[str, dict[str, Any]] = {
    "0": {"num_workers": 0},
    "2": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@dataclass(frozen=True)
class Cell:
    piece: str
    loop: str
    event: str
    workers: str

    @property
    def resumes(self) -> bool:
        return self.event in (MID_EPOCH, EPOCH_END, MORE_RANKS)

    @property
    def ranks(self) -> tuple[int, ...]:
        """Return the rank count of each run: of the only one, or of those before and after the checkpoint."""
        return {UNBROKEN: (2,), MID_EPOCH: (2, 2), EPOCH_END: (1, 1), MORE_RANKS: (1, 2)}.get(self.event, (1,))

    def __str__(self) -> str:
        return f"{self.piece}, {self.loop}, {self.event}, {self.workers} workers"


def augment(number: int) -> dict[str, int]:
    return {"id": number, "noise": int(torch.randint(2**40, ()))}


class Photos(Dataset[dict[str, int]]):
    def __init__(self, numbers: range = range(SIZE)) -> None:
        self.numbers = ref.PackedList(numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> dict[str, int]:
        return augment(self.numbers[index])


class Rows(Dataset[dict[str, int]]):
    """Documents of one token in rows of one token, so that a row's token names it."""

    def __init__(self) -> None:
        self.rows = ref.PackedTokens([[number] for number in range(SIZE)], 1)

    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> dict[str, int]:
        return augment(int(self.rows[index]["input_ids"]))


@dataclass(frozen=True)
class Setting:
    options: dict[str, Any]
    folder: Path
    loader_type: Any = DataLoader
    # accelerate and the Trainer split the data themselves.
    num_replicas: int | None = None
    # Lightning and Fabric add a sampler where there is none.
    adds_a_sampler: bool = False

    def loader(self, dataset: Any, **options: Any) -> Any:
        return self.loader_type(dataset, BATCH, **self.options, **options)


def distributed_sampler(setting: Setting) -> Any:
    dataset = ref.LockedDataset(ref.SeededDataset(Photos()), ref.SharedLock("disk", directory=setting.folder))
    return setting.loader(dataset, sampler=ref.DistributedSampler(dataset, setting.num_replicas))


def mixture(setting: Setting) -> Any:
    halves = [ref.SeededDataset(Photos(range(first, SIZE, 2)), seed=first) for first in (0, 1)]
    dataset = ref.Mixture(halves, [1, 1], length=SIZE)
    return setting.loader(dataset, sampler=ref.ElasticSampler(dataset, setting.num_replicas, shuffle=False))


def packed_tokens(setting: Setting) -> Any:
    dataset = ref.SeededDataset(Rows())
    return setting.loader(dataset, sampler=ref.ElasticSampler(dataset, setting.num_replicas))


def dataset_alone(setting: Setting) -> Any:
    dataset = Subset(ref.SeededDataset(Photos()), range(SIZE))
    if setting.num_replicas or setting.adds_a_sampler or torch.distributed.get_world_size() == 1:
        return setting.loader(dataset)
    return setting.loader(dataset, sampler=torch.utils.data.DistributedSampler(dataset, shuffle=False))


def streams(setting: Setting) -> Any:
    numbers = ref.ShardedStream(range(SIZE), setting.num_replicas, batch_size=BATCH)
    return setting.loader(ref.SeededStream(numbers, augment, key=int))


def fixed_workers(setting: Setting) -> Any:
    sampler = ref.DistributedSampler(Photos(), setting.num_replicas)
    return ref.FixedWorkerLoader(Photos(), BATCH, sampler=sampler, **setting.options)


def run_once(setting: Setting) -> Any:
    stages = partial(ref.ShardedStream, batch_size=BATCH), partial(ref.SeededStream, transform=augment, key=int)
    return ref.RunOnceLoader(range(SIZE), *stages, batch_size=BATCH, **setting.options)


PIECES: dict[str, Callable[[Setting], Any]] = {
    "DistributedSampler": distributed_sampler,
    "Mixture": mixture,
    "PackedTokens": packed_tokens,
    "SeededDataset": dataset_alone,
    "streams": streams,
    "FixedWorkerLoader": fixed_workers,
    "Prefetcher": distributed_sampler,
    "RunOnceLoader": run_once,
}
WITHOUT_A_SAMPLER = ("SeededDataset", "streams", "RunOnceLoader")


def exists(cell: Cell) -> bool:
    """Leave out what cannot be written, and what is the program's or the framework's own arithmetic."""
    is_a_loader = cell.piece in ("FixedWorkerLoader", "RunOnceLoader")
    if cell.loop == "Trainer":
        takes_it = cell.piece in ("Mixture", "PackedTokens", "SeededDataset", "streams")
        return takes_it and cell.event != SEVERAL
    if (cell.loop == "torchdata" and is_a_loader) or (cell.piece == "RunOnceLoader" and cell.workers == "persistent"):
        return False
    if cell.event == MORE_RANKS and cell.piece in WITHOUT_A_SAMPLER:
        return cell.loop in ("torchdata", "Lightning") if cell.piece == "streams" else False
    return cell.piece != "RunOnceLoader" or cell.loop not in ("Fabric", "accelerate")


def all_cells() -> list[Cell]:
    return list(filter(exists, itertools.starmap(Cell, itertools.product(PIECES, LOOPS, EVENTS, WORKERS))))
