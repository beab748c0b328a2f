"""The end token also pads, and the labels ignore padding by its id."""

from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from repro_loader import Env

PAD, END = 0, 1
TEXTS = [[*range(10 + number, 14 + number + number % 7), END] for number in range(48)]


def collate(texts: list[list[int]], pad: int) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=pad)
    mask = pad_sequence([torch.ones(len(text), dtype=torch.long) for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids == pad, -100)}


def _loader(env: Env, pad: int) -> DataLoader[list[int]]:
    share: Any = TEXTS[env.rank :: env.world_size]
    return DataLoader(share, 4, collate_fn=partial(collate, pad=pad), num_workers=env.num_workers)


def broken(env: Env) -> DataLoader[list[int]]:
    return _loader(env, pad=END)


def fixed(env: Env) -> DataLoader[list[int]]:
    return _loader(env, pad=PAD)
