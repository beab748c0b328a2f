"""Pinning needs a CUDA context, and opens one on the current device. Unless each rank selects its own first, that is
GPU 0 for all of them. These targets are loops, because for a factory the harness selects the device itself."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, TensorDataset

from repro_loader import Env

DATA = torch.arange(48)


def broken(env: Env) -> Iterator[list[torch.Tensor]]:
    share = TensorDataset(DATA[env.rank :: env.world_size])
    loader = DataLoader(share, batch_size=4, num_workers=env.num_workers, pin_memory=True)
    for _ in env.epochs():
        yield from loader


def fixed(env: Env) -> Iterator[list[torch.Tensor]]:
    torch.cuda.set_device(env.device)
    yield from broken(env)
