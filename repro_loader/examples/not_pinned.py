"""`pin_memory=True` finds tensors in mappings and sequences, and passes any other object through as it is. Its
`non_blocking` copies then block. A batch class needs a `pin_memory` method."""

from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, TensorDataset

from repro_loader import Env

DATA = TensorDataset(torch.arange(48))


@dataclass
class Batch:
    tokens: torch.Tensor

    @classmethod
    def collate(cls, samples: list[tuple[torch.Tensor, ...]]) -> "Batch":
        return cls(torch.stack([tokens for (tokens,) in samples]))


class PinnableBatch(Batch):
    def pin_memory(self) -> Batch:
        return PinnableBatch(self.tokens.pin_memory())


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    return DataLoader(DATA, batch_size=4, num_workers=env.num_workers, pin_memory=True, collate_fn=Batch.collate)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    collate = PinnableBatch.collate
    return DataLoader(DATA, batch_size=4, num_workers=env.num_workers, pin_memory=True, collate_fn=collate)
