"""The sampler is given one weight for each class, not for each sample, so it draws only the first two samples."""

import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from repro_loader import Env

LABELS = (torch.arange(96) % 4 == 1).long()
DATA = TensorDataset(torch.arange(96.0).view(96, 1), LABELS)
CLASS_WEIGHTS = 1 / LABELS.bincount()


def _loader(env: Env, weights: torch.Tensor) -> DataLoader[tuple[torch.Tensor, ...]]:
    generator = torch.Generator().manual_seed(env.seed * env.world_size + env.rank)
    sampler = WeightedRandomSampler(weights.tolist(), len(DATA) // env.world_size, generator=generator)
    return DataLoader(DATA, 8, sampler=sampler, num_workers=env.num_workers)


def broken(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    return _loader(env, CLASS_WEIGHTS)


def fixed(env: Env) -> DataLoader[tuple[torch.Tensor, ...]]:
    return _loader(env, CLASS_WEIGHTS[LABELS])
