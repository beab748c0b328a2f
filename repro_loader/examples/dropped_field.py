"""The step asks the batch for a field by another name, so the model trains without its pictures."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from repro_loader import Env

SAMPLES: Any = [{"size": torch.tensor([n / 48]), "picture": torch.full([12], n / 48)} for n in range(48)]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_size, self.of_picture = nn.Linear(1, 1), nn.Linear(12, 1)

    def forward(self, size: torch.Tensor, picture: torch.Tensor | None) -> Any:
        return self.of_size(size) + (0 if picture is None else self.of_picture(picture))


def _train(env: Env, name: str) -> Iterator[dict[str, torch.Tensor]]:
    model, loader = Model(), DataLoader(SAMPLES[env.rank :: env.world_size], 4, num_workers=env.num_workers)
    for _ in env.epochs():
        for batch in loader:
            yield batch
            model(batch["size"], batch.get(name)).square().mean().backward()


def broken(env: Env) -> Iterator[dict[str, torch.Tensor]]:
    yield from _train(env, name="image")


def fixed(env: Env) -> Iterator[dict[str, torch.Tensor]]:
    yield from _train(env, name="picture")
