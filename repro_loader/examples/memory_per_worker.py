"""The table is loaded on first use, which is after the workers have started, so each of them holds all of it. A
tensor that is loaded before they start is shared by all of them."""

import torch
from torch.utils.data import Dataset

from repro_loader import Env


def load_table() -> torch.Tensor:
    return torch.ones(48, 2**19)  # 100 MB


class Features(Dataset[torch.Tensor]):
    def __init__(self, table: torch.Tensor | None = None) -> None:
        self.table = table

    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.table is None:
            self.table = load_table()
        return self.table[index, :4] * index


def broken(env: Env) -> Features:
    return Features()


def fixed(env: Env) -> Features:
    return Features(load_table())
