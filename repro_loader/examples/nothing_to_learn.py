"""Only the answer has labels, and truncation cuts it off."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from repro_loader import Env

PROMPT, ANSWER = 16, 4
CHATS = [list(range(number, number + PROMPT + ANSWER)) for number in range(48)]


def collate(chats: list[list[int]], kept: slice) -> dict[str, torch.Tensor]:
    ids = torch.tensor(chats)
    labels = ids.masked_fill(torch.arange(PROMPT + ANSWER) < PROMPT, -100)
    return {"input_ids": ids[:, kept], "labels": labels[:, kept]}


def _loader(env: Env, kept: slice) -> DataLoader[list[int]]:
    share: Any = CHATS[env.rank :: env.world_size]
    return DataLoader(share, 4, collate_fn=partial(collate, kept=kept), num_workers=env.num_workers)


def broken(env: Env) -> DataLoader[list[int]]:
    return _loader(env, kept=slice(12))


def fixed(env: Env) -> DataLoader[list[int]]:
    return _loader(env, kept=slice(-12, None))
