"""The labels are a plain copy of the padded inputs."""

from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from repro_loader import Env

PAD, END = 0, 1
TEXTS = [[*range(10 + number, 14 + number + number % 7), END] for number in range(48)]


def collate(texts: list[list[int]], label_of_padding: int) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=PAD)
    labels = ids.masked_fill(ids == PAD, label_of_padding)
    return {"input_ids": ids, "attention_mask": ids != PAD, "labels": labels}


def _loader(env: Env, label_of_padding: int) -> DataLoader[list[int]]:
    share: Any = TEXTS[env.rank :: env.world_size]
    return DataLoader(
        share, 4, collate_fn=partial(collate, label_of_padding=label_of_padding), num_workers=env.num_workers
    )


def broken(env: Env) -> DataLoader[list[int]]:
    return _loader(env, label_of_padding=PAD)


def fixed(env: Env) -> DataLoader[list[int]]:
    return _loader(env, label_of_padding=-100)
