"""A forked worker inherits the changed setting. A spawned one imports the module afresh and sees the default. What is
stored on the dataset reaches both."""

from torch.utils.data import Dataset

from repro_loader import Env

SETTINGS = {"scale": 1}


class Scaled(Dataset[int]):
    def __init__(self, scale: int | None = None) -> None:
        self.scale = scale

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> int:
        return index * (self.scale or SETTINGS["scale"])


def broken(env: Env) -> Scaled:
    SETTINGS["scale"] = 100
    return Scaled()


def fixed(env: Env) -> Scaled:
    return Scaled(scale=100)
