"""Each fetch opens a descriptor and never closes it. A short run is fine, and a long one ends in "Too many open
files"."""

import os

from torch.utils.data import Dataset

from repro_loader import Env


class Records(Dataset[bytes]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> bytes:
        with open(__file__, "rb") as file:
            return os.pread(file.fileno(), 16, 16 * index)


class LeakingRecords(Records):
    def __getitem__(self, index: int) -> bytes:
        return os.pread(os.open(__file__, os.O_RDONLY), 16, 16 * index)


def broken(env: Env) -> Records:
    return LeakingRecords()


def fixed(env: Env) -> Records:
    return Records()
