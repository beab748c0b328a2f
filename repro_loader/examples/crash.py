"""The default `collate_fn` stacks samples, which fails as soon as two in a batch differ in length."""

from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from repro_loader import Env


class Sentences(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((1 + index % 3,), index)


def broken(env: Env) -> DataLoader[torch.Tensor]:
    return DataLoader(Sentences(), batch_size=4, num_workers=env.num_workers)


def fixed(env: Env) -> DataLoader[torch.Tensor]:
    pad = partial(pad_sequence, batch_first=True)
    return DataLoader(Sentences(), batch_size=4, num_workers=env.num_workers, collate_fn=pad)
