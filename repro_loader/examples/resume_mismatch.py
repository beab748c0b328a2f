"""The checkpoint has the epoch but not the position in it, so a job that resumes trains on the start of that epoch
again. `ElasticSampler` saves both, and can resume on another rank count."""

from collections.abc import Iterable

import torch
from torch.utils.data import DistributedSampler, TensorDataset

from repro_loader import Env
from repro_loader.reference import ElasticSampler

DATA = TensorDataset(torch.arange(24))


class EpochOnlySampler(DistributedSampler[int]):
    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.set_epoch(state["epoch"])


def broken(env: Env) -> Iterable[int]:
    return EpochOnlySampler(DATA, env.world_size, env.rank, seed=env.seed)


def fixed(env: Env) -> Iterable[int]:
    return ElasticSampler(DATA, env.world_size, env.rank, seed=env.seed)
