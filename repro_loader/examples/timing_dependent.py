"""A curriculum counts fetches in shared memory. The counter is locked, yet which sample gets which count depends on
which worker is faster. The epoch measures progress as well, and is the same whoever asks first."""

import multiprocessing

from torch.utils.data import Dataset

from repro_loader import Env


class Curriculum(Dataset[dict[str, int]]):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"question": index, "difficulty": self.epoch}


class CountingCurriculum(Curriculum):
    def __init__(self) -> None:
        self.fetched = multiprocessing.Value("i", 0)

    def __getitem__(self, index: int) -> dict[str, int]:
        with self.fetched.get_lock():
            self.fetched.value += 1
            return {"question": index, "difficulty": self.fetched.value}


def broken(env: Env) -> Curriculum:
    return CountingCurriculum()


def fixed(env: Env) -> Curriculum:
    return Curriculum()
