"""The data shifts the labels, and the loss shifts them again."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from repro_loader import Env

WINDOWS = torch.randint(50, (12, 4, 17), generator=torch.Generator().manual_seed(0))


def _train(env: Env, shift: int) -> Iterator[torch.Tensor]:
    embed, rnn, head = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 50)
    for _ in env.epochs():
        for batch in WINDOWS[env.rank :: env.world_size]:
            yield batch
            ids, labels = batch[:, :16], batch[:, shift : 16 + shift]
            scores = head(rnn(embed(ids))[0])
            torch.autograd.backward(cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))


def broken(env: Env) -> Iterator[torch.Tensor]:
    yield from _train(env, shift=1)


def fixed(env: Env) -> Iterator[torch.Tensor]:
    yield from _train(env, shift=0)
