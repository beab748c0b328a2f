"""Forked workers inherit the open file, and share its one offset. When one seeks between another's seek and read,
that one gets the wrong record. `os.pread` takes the position as an argument and leaves the offset alone."""

import os

from torch.utils.data import Dataset

from repro_loader import Env

OPTIONS = {"start": "fork"}  # a spawned worker inherits no descriptor


class Records(Dataset[bytes]):
    def __init__(self) -> None:
        self.descriptor = os.open(__file__, os.O_RDONLY)

    def __del__(self) -> None:
        os.close(self.descriptor)

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> bytes:
        return os.pread(self.descriptor, 16, 16 * index)


class SeekingRecords(Records):
    def __getitem__(self, index: int) -> bytes:
        os.lseek(self.descriptor, 16 * index, os.SEEK_SET)
        return os.read(self.descriptor, 16)


def broken(env: Env) -> Records:
    return SeekingRecords()


def fixed(env: Env) -> Records:
    return Records()
