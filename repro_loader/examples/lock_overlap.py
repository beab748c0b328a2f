"""The tape serves one reader at a time, which `section` declares. The marker takes no lock, and neither does the
dataset, so two workers are inside at once. `LockedDataset` holds one lock, shared by the whole host, for each read."""

from torch.utils.data import Dataset

from repro_loader import Env, section
from repro_loader.reference import LockedDataset


class Tape(Dataset[int]):
    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> int:
        with section("tape"):
            return index


def broken(env: Env) -> Dataset[int]:
    return Tape()


def fixed(env: Env) -> Dataset[int]:
    return LockedDataset(Tape(), "tape")
