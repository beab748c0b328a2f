"""What the samplers share: one seed, epochs, block-wise iteration and checkpoints."""

from __future__ import annotations

import copyreg
import functools
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from . import _frameworks
from ._arguments import Tail, epoch_number, integer, mismatch
from ._parts import epochs_in, lead
from ._pass import Pass, Share
from ._permutation import Permutation
from ._ranks import in_process_group, must_guess, resolve_replicas, sync_random_seed, warn_unless_split_once

STATE_FORMAT = 1


def share_of(size: int, readers: int, reader: int, tail: Tail) -> int:
    """Count what ``reader`` gets when ``size`` items are dealt out in turn."""
    rounds, left_over = divmod(size, readers)
    return rounds + {"pad": left_over > 0, "drop": 0, "exact": reader < left_over}[tail]


def require_a_full_round(size: int, num_replicas: int, tail: Tail) -> None:
    if tail == "drop" and 0 < size < num_replicas:
        raise ValueError(f"tail='drop' would drop all {size} samples with num_replicas={num_replicas}; use tail='pad'")


class ResumableSampler(Sampler[int], ABC):
    # Stored in states, so it must outlive any renaming or subclassing.
    _KIND: ClassVar[str]

    def __init__(
        self, datasets: Iterable[object], num_replicas: int | None, rank: int | None, shuffle: bool, seed: int | None
    ) -> None:
        self.num_replicas, self.rank = resolve_replicas(num_replicas, rank)
        if not isinstance(shuffle, bool):
            raise TypeError(mismatch("shuffle", shuffle, "True or False"))
        self.shuffle = shuffle
        self.seed = self._agree_on(seed)
        self.epoch = 0
        self._guessed_replicas = must_guess(num_replicas)
        self._followers = [epoch for dataset in datasets for epoch in epochs_in(dataset)]
        self._start = 0
        # The pass that a state would describe, and the latest one that may still be read.
        self._pass = self._open_pass = Pass()
        self._epoch_is_known = False
        self._set_epoch_was_called = False
        # These two say what has happened since an index was last read.
        self._epoch_is_newly_set = False
        self._state_is_newly_loaded = False
        self._restored_by_loader = False
        self._loader_will_restart = False
        self._shortened_length: int | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for torch's ``DistributedSampler`` if this splits the data, so that Lightning does not do it again.

        A sampler for one replica must not pass, since Lightning would then give every rank all the data.
        """
        return _as_torchs(type(self)) if vars(self).get("num_replicas", 1) > 1 else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would take the class from __class__.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return copyreg._reconstructor, (type(self), object, None), state  # type: ignore[attr-defined]

    @abstractmethod
    def _share(self, start: int) -> Share:
        """Return what this rank has to yield from the position ``start`` on."""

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
        """Select the epoch, also for the reference pieces in the dataset. A position loaded for it is kept."""
        self._select(epoch_number(epoch))
        self._set_epoch_was_called = True

    def _select(self, epoch: int) -> None:
        self._warn_if_cut_short()
        if epoch < self.epoch and self._state_is_newly_loaded:
            _warn_of_earlier_epoch(epoch, self.epoch)
        # accelerate does not count a pass that was empty, and would ask for this one for ever.
        if epoch != self.epoch or (self._restored_by_loader and self._pass.finished):
            self._start = 0
        self._leave_pass(outdated=epoch != self.epoch)
        self.epoch, self._epoch_is_known, self._epoch_is_newly_set = epoch, True, True
        lead(self._followers, epoch)

    def _leave_pass(self, *, outdated: bool) -> None:
        self._open_pass.interrupt(outdated=outdated)
        self._pass = Pass()

    def __len__(self) -> int:
        """Count this rank's indices: after the program's own ``load_state_dict``, those that remain.

        A framework that takes one length for all epochs is told that of a whole epoch.
        """
        if self._start and (self._restored_by_loader or _frameworks.will_keep_this_length()):
            return self._share(0).length
        remaining = self._share(self._start).length
        self._shortened_length = remaining if self._start else None
        return remaining

    def _warn_if_cut_short(self) -> None:
        """Warn if a whole epoch was left about where the resumed one had ended, with no new call of ``len``."""
        short, previous = self._shortened_length, self._pass
        if short and not self._start and not previous.finished and previous.handed_out >= short:
            self._shortened_length = None
            warnings.warn(
                f"an epoch was left early, perhaps because the loop kept the length {short} that the sampler had "
                "just after load_state_dict. Take len(loader) before that call, or anew in each epoch",
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[int]:
        if _frameworks.state_being_restored() is None:
            self._warn_if_cut_short()
            if self._pass.finished and not self._loader_will_restart:
                # Or a loop that never calls set_epoch would skip the same samples in every later epoch.
                self._start = 0
            self._loader_will_restart = False
        self._ask_framework_for_epoch()
        warn_unless_split_once(self._KIND, self.num_replicas, guessed=self._guessed_replicas)
        self._pass = self._open_pass = Pass()
        share = self._share(self._start)
        permutation = Permutation(share.size, "order", self.seed, self.epoch, share.offset) if self.shuffle else None
        return itertools.chain.from_iterable(self._pass.blocks(share, permutation, self._on_read))

    def _ask_framework_for_epoch(self) -> None:
        """Take the epoch that Lightning will set too late, or that accelerate sets too few wrappers deep."""
        epoch = _frameworks.epoch_about_to_be_set()
        told_too_late = epoch and not self._set_epoch_was_called and _frameworks.lightning_is_resuming()
        if told_too_late and _frameworks.lightning_wrapped_the_sampler():
            warnings.warn(
                f"Lightning resumes epoch {epoch} before it calls set_epoch on the sampler that it put around this "
                "one, so the order differs from the unbroken run's. Build the sampler in train_dataloader, where "
                "it can split the data over the ranks itself",
                stacklevel=2,
            )
        if epoch is None and not self._set_epoch_was_called and _frameworks.prepared_loader() is not None:
            epoch = _frameworks.current_epoch()
        if epoch is not None and not (self._restored_by_loader and self._state_is_newly_loaded):
            self._select(epoch)

    def _on_read(self, current: Pass) -> None:
        if current is self._open_pass:
            self._pass = current
        self._epoch_is_newly_set = self._state_is_newly_loaded = False
        if self._epoch_is_known:
            # Another sampler over the same dataset may have moved it since.
            lead(self._followers, self.epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Record the position after this rank has trained on ``consumed`` samples of the current iteration.

        After a resume, count from the resume. The default is the number of indices handed out, with a warning if
        that includes prefetched batches.
        """
        if consumed is None:
            consumed = self._pass.handed_out
            if self._pass.is_ahead_of_training and not _frameworks.a_loader_is_saving():
                warnings.warn(
                    "this state counts batches that were prefetched and not trained on, so a resume would skip "
                    "them. Call state_dict(consumed=samples_trained_on), or save a StatefulDataLoader",
                    stacklevel=2,
                )
        consumed = integer("consumed", consumed, 0)
        if consumed > (remaining := self._share(self._start).length):
            expected = f"at most {remaining}, this rank's samples since the epoch began or was resumed"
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
        self.seed, epoch, start = (
            integer("seed", _field(state, "seed")),
            epoch_number(_field(state, "epoch")),
            integer("position", _field(state, "position"), 0, self._last_position()),
        )
        loader_state = _frameworks.state_being_restored()
        self._restored_by_loader = loader_state is not None
        if loader_state is not None:
            epoch, start = self._reconcile(epoch, start, pass_was_over=bool(loader_state.get("_iterator_finished")))
        self._leave_pass(outdated=(epoch, start) != (self.epoch, self._start))
        self.epoch, self._start, self._state_is_newly_loaded = epoch, start, True
        # A loop that never calls set_epoch saves epoch 0 too, and its datasets should go on warning of that.
        self._epoch_is_known = self._epoch_is_known or epoch > 0
        if self._epoch_is_known:
            lead(self._followers, epoch)

    def _reconcile(self, epoch: int, start: int, *, pass_was_over: bool) -> tuple[int, int]:
        """Choose an epoch and position when a ``StatefulDataLoader`` loads its state, after the loop's set_epoch."""
        asked_for = _frameworks.epoch_about_to_be_set()
        if asked_for is None and self._epoch_is_newly_set:
            asked_for = self.epoch
        if asked_for is not None and asked_for > epoch:
            return asked_for, 0
        if asked_for is not None and asked_for < epoch:
            _warn_of_earlier_epoch(asked_for, epoch)
        if not pass_was_over:
            return epoch, start
        # The loader throws the restored pass away and starts another. A loop that named this epoch has had it all.
        if asked_for == epoch and _frameworks.prepared_loader() is None:
            self._loader_will_restart = True
            return epoch, self._last_position()
        return epoch, 0

    def _identity(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "sampler": self._KIND, "shuffle": self.shuffle, **self._settings()}


@functools.cache
def _as_torchs(kind: type) -> type:
    return type(kind.__name__, (kind, torch.utils.data.DistributedSampler), {"__module__": kind.__module__})


def _warn_of_earlier_epoch(asked_for: int, loaded: int) -> None:
    warnings.warn(
        f"the loop is in epoch {asked_for}, but load_state_dict was given a state from epoch {loaded}, so epochs "
        f"will be repeated. Resume the loop with set_epoch({loaded}); under accelerate, call it on the prepared loader",
        stacklevel=3,
    )


def _field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"state has no {name!r}: expected the result of state_dict(), but got keys {list(state)}")
    return state[name]
