"""The positions restart with each packed sample, but the mask is only causal."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from repro_loader import Env

END = 1
TEXTS = [[*range(10 + number, 14 + number + number % 7), END] for number in range(48)]


def collate(texts: list[list[int]], keeps_apart: bool) -> dict[str, torch.Tensor]:
    ids = torch.cat([torch.tensor(text) for text in texts])[None]
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    sample = (positions == 0).cumsum(1) * keeps_apart
    mask = (sample == sample.T).tril()[None, None]
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "labels": labels}


def _loader(env: Env, keeps_apart: bool) -> DataLoader[list[int]]:
    share: Any = TEXTS[env.rank :: env.world_size]
    return DataLoader(share, 4, collate_fn=partial(collate, keeps_apart=keeps_apart), num_workers=env.num_workers)


def broken(env: Env) -> DataLoader[list[int]]:
    return _loader(env, keeps_apart=False)


def fixed(env: Env) -> DataLoader[list[int]]:
    return _loader(env, keeps_apart=True)
