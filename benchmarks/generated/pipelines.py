"""The real datasets, samplers and loaders of a recipe."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from .recipes import WIDTH, Recipe

PADDING = 3


def rows(recipe: Recipe, epoch: int, *reader: int) -> Iterator[list[int]]:
    """Yield the samples of one reader, who is given by rank, ranks, worker and workers."""
    passes = itertools.count(epoch) if recipe.source == "endless" else [epoch]
    documents = (recipe.tokens(number) for each in passes for number in recipe.share(each, *reader))
    if not recipe.packs:
        yield from documents
        return
    tokens = itertools.chain.from_iterable(documents)
    while len(row := list(itertools.islice(tokens, WIDTH))) == WIDTH:
        yield row


def collate(layout: str, samples: list[list[int]]):
    if layout == "ragged":
        return {"input_ids": samples}
    padded = pad_sequence(list(map(torch.tensor, samples)), layout != "time-first", PADDING)
    return {"input_ids": padded} if layout == "fields" else padded


class Documents(Dataset):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def __len__(self) -> int:
        return self.recipe.size

    def __getitem__(self, index: int) -> list[int]:
        return self.recipe.tokens(index)


class Shares(Sampler):
    def __init__(self, recipe: Recipe, rank: int, ranks: int) -> None:
        self.recipe, self.place, self.epoch, self.saved = recipe, (rank, ranks), 0, None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.recipe.share(self.epoch, *self.place))

    def __iter__(self) -> Iterator[int]:
        start = self.recipe.resumed_at(self.saved[1]) if self.saved and self.saved[0] == self.epoch else 0
        return iter(self.recipe.share(self.epoch, *self.place)[start:].tolist())


class ResumableShares(Shares):
    def state_dict(self, consumed: int) -> dict:
        before = self.saved[1] if self.saved and self.saved[0] == self.epoch else 0
        return {"saved": (self.epoch, before + consumed)}

    def load_state_dict(self, state: dict) -> None:
        self.saved = state["saved"]


class Stream(IterableDataset):
    def __init__(self, recipe: Recipe, rank: int, ranks: int) -> None:
        self.recipe, self.place, self.epoch = recipe, (rank, ranks), 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        info = get_worker_info()
        return rows(self.recipe, self.epoch, *self.place, *((info.id, info.num_workers) if info else (0, 1)))


class SkippingLoader(DataLoader):
    """Resumes a stream by reading past the batches that were trained on."""

    position = skipped = 0

    def __iter__(self):
        self.position, self.skipped = self.skipped, 0
        for batch in itertools.islice(super().__iter__(), self.position, None):
            self.position += 1
            yield batch
        self.position = 0

    def state_dict(self) -> dict:
        return {"position": self.position}

    def load_state_dict(self, state: dict) -> None:
        self.skipped = self.dataset.recipe.resumed_at(state["position"])


def build(recipe: Recipe, env) -> DataLoader:
    options = {
        "batch_size": recipe.batch,
        "num_workers": env.num_workers,
        "collate_fn": partial(collate, recipe.layout),
    }
    if recipe.source == "indexed":
        sampler = (ResumableShares if recipe.resumes else Shares)(recipe, env.rank, env.world_size)
        return DataLoader(Documents(recipe), sampler=sampler, **options)
    return (SkippingLoader if recipe.resumes else DataLoader)(Stream(recipe, env.rank, env.world_size), **options)
