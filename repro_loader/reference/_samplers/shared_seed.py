"""One seed for a sampler on all ranks, with no collective call.

A collective would hang where the ranks take turns, as under ``main_process_first()``. So the first rank leaves its
seed in the process group's store and goes on, and each other rank fetches it when it first needs it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .._arguments import integer
from .._ranks import in_process_group


class SharedSeed:
    def __init__(self, seed: int | None) -> None:
        self._was_given = seed is not None
        self._value = torch.initial_seed() if seed is None else integer("seed", seed)
        self._is_offered = False
        self._key_to_fetch: str | None = None

    def offer(self, name: str, num_replicas: int) -> None:
        """Match this with the other ranks' sampler of the same ``name`` that was built in the same turn."""
        if self._is_offered or num_replicas == 1:
            return
        # With fewer replicas than ranks, the first rank may never build the sampler.
        if in_process_group() and num_replicas == dist.get_world_size():
            turn = _store().add(f"repro-loader/turns/{name}/{dist.get_rank()}", 1)
            key = f"repro-loader/seeds/{name}/{turn}"
            if dist.get_rank() == 0:
                _store().set(key, str(self._value))
            elif dist.get_backend() != "fake":  # There the other ranks do not exist.
                self._key_to_fetch = key
        elif not self._was_given:
            raise ValueError(
                f"seed=None needs a process group of num_replicas={num_replicas} ranks to agree in; "
                "pass one seed on every rank, such as sync_random_seed(group=...)"
            )
        self._is_offered = True

    def get(self) -> int:
        if self._key_to_fetch is not None:
            self._value, self._key_to_fetch = int(_store().get(self._key_to_fetch)), None
        return self._value

    def set(self, seed: int) -> None:
        self._value, self._was_given, self._key_to_fetch = integer("seed", seed), True, None

    def __getstate__(self) -> dict[str, Any]:
        # The copy may be used where there is no store.
        self.get()
        return vars(self)


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
