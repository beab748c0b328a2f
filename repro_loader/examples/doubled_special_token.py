"""The template has written the start token, and the collate function adds another."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from repro_loader import Env

START = 2
CHATS = [[START, *range(10 + number, 20 + number)] for number in range(48)]


def collate(chats: list[list[int]], adds_start: bool) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.tensor([[START, *chat] if adds_start else chat for chat in chats])}


def _loader(env: Env, adds_start: bool) -> DataLoader[list[int]]:
    share: Any = CHATS[env.rank :: env.world_size]
    return DataLoader(share, 4, collate_fn=partial(collate, adds_start=adds_start), num_workers=env.num_workers)


def broken(env: Env) -> DataLoader[list[int]]:
    return _loader(env, adds_start=True)


def fixed(env: Env) -> DataLoader[list[int]]:
    return _loader(env, adds_start=False)
