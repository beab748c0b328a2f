"""The worker's id is part of each sample's seed, so tuning `num_workers` for speed also changes the training data.
The seed, the epoch and the index already tell samples apart."""

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from repro_loader import Env


class Noisy(Dataset[float]):
    def __init__(self, seed: int, *, by_worker: bool) -> None:
        self.seed, self.by_worker, self.epoch = seed, by_worker, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return 48

    def __getitem__(self, index: int) -> float:
        worker = get_worker_info()
        salt = worker.id if worker and self.by_worker else 0
        return index + np.random.default_rng([self.seed, self.epoch, index, salt]).normal()


def broken(env: Env) -> Noisy:
    return Noisy(env.seed, by_worker=True)


def fixed(env: Env) -> Noisy:
    return Noisy(env.seed, by_worker=False)
