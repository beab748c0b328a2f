"""The early return for a damaged record skips the release, so the next read waits for ever. A `with` block releases
the lock on every path."""

from torch.utils.data import Dataset

from repro_loader import Env

DAMAGED = 5


class Records(Dataset[int]):
    def __init__(self, env: Env) -> None:
        self.lock = env.lock("archive")

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> int:
        with self.lock:
            return -1 if index == DAMAGED else index


class ForgetfulRecords(Records):
    def __getitem__(self, index: int) -> int:
        self.lock.acquire()
        if index == DAMAGED:
            return -1
        self.lock.release()
        return index


def broken(env: Env) -> Records:
    return ForgetfulRecords(env)


def fixed(env: Env) -> Records:
    return Records(env)
