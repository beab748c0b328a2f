"""A forked worker inherits the dataset, but a spawned one gets a pickled copy, and a lambda cannot be pickled. So
this works on Linux until the start method changes."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, arange, div
from torch.utils.data import Dataset

from repro_loader import Env


class Images(Dataset[Tensor]):
    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        self.transform = transform

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(arange(4) + index)


def broken(env: Env) -> Images:
    return Images(lambda image: image / 255)


def fixed(env: Env) -> Images:
    return Images(partial(div, other=255))
