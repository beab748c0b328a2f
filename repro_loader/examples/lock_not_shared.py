"""A `threading.Lock` belongs to one process. Each worker locks a copy of its own, which keeps nobody out. This is
reported even when the workers happen to miss each other; when they meet, `lock-overlap` is reported as well."""

import threading

from torch.utils.data import Dataset

from repro_loader import Env, section
from repro_loader.reference import LockedDataset

LOCK = threading.Lock()


class Tape(Dataset[int]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> int:
        with section("tape"):
            return index


class ThreadLockedTape(Tape):
    def __getitem__(self, index: int) -> int:
        with LOCK:
            return super().__getitem__(index)


def broken(env: Env) -> Dataset[int]:
    return ThreadLockedTape()


def fixed(env: Env) -> Dataset[int]:
    return LockedDataset(Tape(), "tape")
