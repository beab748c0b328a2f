"""What the samplers share: one seed, epochs, block-wise iteration and checkpoints."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from ._arguments import Tail, epoch_number, integer, mismatch
from ._permutation import Permutation
from ._ranks import in_process_group, resolve_replicas, sync_random_seed

STATE_FORMAT = 1
# Large enough to hide NumPy's cost per call, small enough to stay in cache and give the first index at once.
_BLOCK = 8192


def share_of(size: int, readers: int, reader: int, tail: Tail) -> int:
    """Count what ``reader`` gets when ``size`` items are dealt out in turn."""
    rounds, left_over = divmod(size, readers)
    return rounds + {"pad": left_over > 0, "drop": 0, "exact": reader < left_over}[tail]


def require_a_full_round(size: int, num_replicas: int, tail: Tail) -> None:
    if tail == "drop" and 0 < size < num_replicas:
        raise ValueError(f"tail='drop' would drop all {size} samples with num_replicas={num_replicas}; use tail='pad'")


class Share(NamedTuple):
    """A rank's part of an epoch: ``length`` positions in the order of ``size`` samples that begin at ``offset``."""

    size: int
    first: int
    stride: int
    length: int
    offset: int = 0


class _Pass:
    """One iteration. It counts by blocks, so that handing out an index runs no Python code."""

    def __init__(self) -> None:
        self.finished = False
        self._block: Iterator[int] = iter(())
        self._block_end = 0

    @property
    def handed_out(self) -> int:
        return self._block_end - operator.length_hint(self._block)

    def blocks(self, share: Share, permutation: Permutation | None) -> Iterator[Iterator[int]]:
        for begin in range(0, share.length, _BLOCK):
            end = min(begin + _BLOCK, share.length)
            steps = np.arange(begin, end, dtype=np.uint64)
            # Padding wraps round to the start of the order, as many times as it takes.
            positions = (steps * np.uint64(share.stride) + np.uint64(share.first)) % np.uint64(share.size)
            indices = positions if permutation is None else permutation(positions)
            self._block, self._block_end = iter((indices + np.uint64(share.offset)).tolist()), end
            yield self._block
        self.finished = True


class ResumableSampler(Sampler[int], ABC):
    # Stored in states, so it must outlive any renaming or subclassing.
    _KIND: ClassVar[str]

    def __init__(self, num_replicas: int | None, rank: int | None, shuffle: bool, seed: int | None) -> None:
        self.num_replicas, self.rank = resolve_replicas(num_replicas, rank)
        if not isinstance(shuffle, bool):
            raise TypeError(mismatch("shuffle", shuffle, "True or False"))
        self.shuffle = shuffle
        self.seed = self._agree_on(seed)
        self.epoch = 0
        self._start = 0
        self._pass = _Pass()

    @abstractmethod
    def _share(self) -> Share:
        """Return what this rank has to yield from ``_start`` on."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return what must be the same for a saved position to mean the same."""

    def _position_after(self, consumed: int) -> int:
        return self._start + consumed

    @abstractmethod
    def _last_position(self) -> int: ...

    def _agree_on(self, seed: int | None) -> int:
        if not self.shuffle:
            return 0 if seed is None else integer("seed", seed)
        # With fewer replicas than ranks, some ranks may never build the sampler, and a broadcast would hang.
        if in_process_group() and self.num_replicas == dist.get_world_size() > 1:
            return sync_random_seed(seed)
        if seed is None and self.num_replicas > 1:
            raise ValueError(
                f"seed=None needs a process group of num_replicas={self.num_replicas} ranks to agree in; "
                "pass one seed on every rank, such as sync_random_seed(group=...)"
            )
        return torch.initial_seed() if seed is None else integer("seed", seed)

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch. A position loaded for this same epoch is kept."""
        epoch = epoch_number(epoch)
        if epoch != self.epoch:
            self.epoch, self._start = epoch, 0
        self._pass = _Pass()

    def __len__(self) -> int:
        """Count this rank's indices: after ``load_state_dict``, those that remain."""
        return self._share().length

    def __iter__(self) -> Iterator[int]:
        if self._pass.finished:
            # Or a loop that never calls set_epoch would skip the same samples in every later epoch.
            self._start = 0
        self._pass = _Pass()
        share = self._share()
        permutation = Permutation(share.size, "order", self.seed, self.epoch, share.offset) if self.shuffle else None
        return itertools.chain.from_iterable(self._pass.blocks(share, permutation))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Record the position after this rank has trained on ``consumed`` samples of the current iteration.

        After a resume, count from the resume. The default is the number of indices handed out, which is too high
        by the prefetched batches if the loader has workers.
        """
        consumed = self._pass.handed_out if consumed is None else integer("consumed", consumed, 0)
        if consumed > len(self):
            expected = f"at most {len(self)}, this rank's samples since the epoch began or was resumed"
            raise ValueError(mismatch("consumed", consumed, expected))
        progress = {"seed": self.seed, "epoch": self.epoch, "position": self._position_after(consumed)}
        return {**self._identity(), **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the seed, epoch and position from ``state``, so that the next iteration continues from there."""
        if not isinstance(state, Mapping):
            raise TypeError(mismatch("state", state, "a mapping from state_dict()"))
        for name, own in self._identity().items():
            if _field(state, name) != own:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, but this sampler has {name}={own!r}"
                )
        self.seed, self.epoch, self._start = (
            integer("seed", _field(state, "seed")),
            epoch_number(_field(state, "epoch")),
            integer("position", _field(state, "position"), 0, self._last_position()),
        )
        self._pass = _Pass()

    def _identity(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "sampler": self._KIND, "shuffle": self.shuffle, **self._settings()}


def _field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"state has no {name!r}: expected the result of state_dict(), but got keys {list(state)}")
    return state[name]
