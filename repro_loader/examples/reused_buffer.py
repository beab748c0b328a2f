"""The reader decodes every frame into one tensor and returns that tensor. A batch is stacked only after all its
frames are read, so it holds the last frame several times."""

import torch
from torch.utils.data import Dataset

from repro_loader import Env


class Frames(Dataset[torch.Tensor]):
    def __init__(self) -> None:
        self.buffer = torch.zeros(4)

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.buffer.fill_(index)


class FreshFrames(Frames):
    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.empty_like(self.buffer).fill_(index)


def broken(env: Env) -> Frames:
    return Frames()


def fixed(env: Env) -> Frames:
    return FreshFrames()
