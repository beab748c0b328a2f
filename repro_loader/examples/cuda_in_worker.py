"""The dataset moves each sample to the GPU. A forked worker cannot use CUDA once its parent has, and a spawned one
opens a context of its own. `Prefetcher` does the copy in the training process, ahead of its use."""

from collections.abc import Iterable

import torch
from torch.utils.data import DataLoader, Dataset

from repro_loader import Env
from repro_loader.reference import Prefetcher


class Images(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((4,), index)


class ImagesOnGpu(Images):
    def __getitem__(self, index: int) -> torch.Tensor:
        return super().__getitem__(index).cuda()


def broken(env: Env) -> Iterable[torch.Tensor]:
    return DataLoader(ImagesOnGpu(), batch_size=4, num_workers=env.num_workers)


def fixed(env: Env) -> Iterable[torch.Tensor]:
    return Prefetcher(DataLoader(Images(), batch_size=4, num_workers=env.num_workers), env.device)
