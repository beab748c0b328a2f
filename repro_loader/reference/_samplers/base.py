"""What the samplers share: one seed, epochs, block-wise iteration and checkpoints."""

from __future__ import annotations

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from torch.utils.data import Sampler

from .. import _frameworks
from .._arguments import Tail, epoch_number, integer, mismatch
from .._epochs.epoch import Epoch, EpochCell, Origin
from .._epochs.passes import pieces_in
from .._epochs.reading import Leader, Reading
from .._frameworks import torch_loaders
from .._frameworks.lightning import errors_unmasked
from .._random.permutation import Permutation
from .._ranks import Replica, has_other_ranks
from .passes import Pass, Share
from .shared_seed import SharedSeed

STATE_FORMAT = 1


def share_of(size: int, readers: int, reader: int, tail: Tail) -> int:
    """Count what ``reader`` gets when ``size`` items are dealt out in turn."""
    rounds, left_over = divmod(size, readers)
    return rounds + {"pad": left_over > 0, "drop": 0, "exact": reader < left_over}[tail]


def require_a_full_round(size: int, num_replicas: int, tail: Tail) -> None:
    if tail == "drop" and 0 < size < num_replicas:
        raise ValueError(f"tail='drop' would drop all {size} samples with num_replicas={num_replicas}; use tail='pad'")


class ResumableSampler(Replica, Leader, Sampler[int], ABC):
    # Stored in states, so it must outlive any renaming or subclassing.
    _KIND: ClassVar[str]

    def __init__(
        self, datasets: Iterable[object], num_replicas: int | None, rank: int | None, shuffle: bool, seed: int | None
    ) -> None:
        self._take_place(num_replicas, rank)
        if not isinstance(shuffle, bool):
            raise TypeError(mismatch("shuffle", shuffle, "True or False"))
        self.shuffle = shuffle
        self._seed = SharedSeed(0 if seed is None and not shuffle else seed)
        self._followers = [piece._clock for dataset in datasets for piece in pieces_in(dataset)]
        self._cell: EpochCell | None = None
        self._epoch, self._start = Epoch(0, Origin.COUNTED), 0
        # The pass that a state would describe, and the latest one that may still be read.
        self._pass = self._open_pass = Pass()
        self._reader: weakref.ref[Any] | None = None
        self._is_read_ahead = False
        self._last_read: Epoch | None = None
        self._last_read_pass = self._pass
        # How far the program's numbers are ahead of the framework's count.
        self._lead_over_count = 0
        # These two say what the program has done since an index was last read.
        self._is_newly_set = False
        self._newly_loaded: int | None = None
        self._restored_by_loader = False
        self._loader_will_restart = False

    def _settle(self) -> None:
        """Do what needs the rank count. A constructor calls this if the count is known, and else the first use."""
        if self.shuffle:
            self._seed.offer(f"{self._KIND} {sorted(self._settings().items())}", self.num_replicas)

    @property
    def seed(self) -> int:
        self._settle()
        return self._seed.get()

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed.set(seed)

    @property
    def epoch(self) -> int:
        return self._epoch.number

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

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

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch, also for the reference pieces in the dataset. A position loaded for it is kept."""
        number = epoch_number(epoch)
        if not _frameworks.is_passing_its_count():
            self._select(Epoch(number))
            self._is_newly_set = True

    def _select(self, epoch: Epoch) -> None:
        is_new = epoch.number != self.epoch
        if self._start and not is_new and self._newly_loaded is not None:
            epoch = epoch._replace(repeat=self._epoch.repeat)
        if is_new or (self._restored_by_loader and self._pass.finished):
            self._start = 0
        self._move_to(epoch, outdated=is_new)

    def _move_to(self, epoch: Epoch, *, outdated: bool) -> None:
        self._open_pass.interrupt(outdated=outdated)
        self._pass, self._epoch = Pass(), epoch
        if epoch.origin is Origin.NAMED:
            for clock in self._followers:
                clock.follow(epoch)

    def __len__(self) -> int:
        """Count this rank's indices: after the program's own ``load_state_dict``, those that remain."""
        return self._share(0 if self._restored_by_loader else self._start).length

    @errors_unmasked()
    def __iter__(self) -> Iterator[int]:
        reading = Reading.find()
        self._settle()
        self._begin_pass(reading)
        self._require_one_split(reading)
        self._require_resumable(reading)
        self._reader = weakref.ref(reading.iterator) if torch_loaders.has_workers(reading.iterator) else None
        self._is_read_ahead = self._reader is not None or _frameworks.is_reading_ahead()
        self._pass = self._open_pass = Pass()
        return itertools.chain.from_iterable(self._pass.blocks(self._on_read))

    def epoch_for(self, reading: Reading) -> Epoch:
        # Without workers the first indices have been drawn by now. A FixedWorkerLoader asks before it starts.
        if reading.iterator is None or torch_loaders.has_workers(reading.iterator):
            self._begin_pass(reading)
        return self._epoch

    def cell_for_workers(self) -> EpochCell:
        self._cell = self._cell or EpochCell()
        return self._cell

    def _begin_pass(self, reading: Reading) -> None:
        """Choose the epoch. A loader asks for several iterators and reads one, so only a read ends the choice."""
        if self._loader_will_restart and reading.restored is None:
            self._loader_will_restart, self._newly_loaded, self._pass = False, self.epoch, Pass()
        if self._pass.finished and reading.restored is None:
            # Or a loop that never calls set_epoch would skip the same samples in every later epoch.
            self._start = 0
        count = reading.loop.count()
        if self._is_newly_set or self._newly_loaded is not None:
            self._keep_programs_epoch(count, reading)
        elif count is not None:
            self._follow_count(count, reading)
        elif reading.dataset is not None and self._last_read and self._epoch.origin is Origin.COUNTED:
            self._require_ranks_in_step()
            self._select(Epoch(self._last_read.number + 1, Origin.COUNTED))

    def _keep_programs_epoch(self, count: int | None, reading: Reading) -> None:
        if self._newly_loaded is not None and self.epoch < self._newly_loaded:
            raise _earlier_epoch(self.epoch, self._newly_loaded)
        if count is None:
            return
        # A 0 from where the sampler was built, or a state from the end of the last epoch, yields to a true count.
        is_stale = self.epoch == 0 if self._is_newly_set else self._start == self._last_position()
        if reading.loop.counts_epochs and reading.loop.is_training and is_stale and count > self.epoch:
            self._select(Epoch(count))
        self._epoch = self._epoch._replace(origin=Origin.NAMED)
        self._lead_over_count = self.epoch - count

    def _follow_count(self, count: int, reading: Reading) -> None:
        number, latest = max(count + self._lead_over_count, 0), self._last_read
        repeat = reading.loop.restarts(reading.dataset)
        if repeat is None and (latest is None or reading.restored is not None):
            if self._depends_on_epoch:
                reading.loop.require_true_count()
        elif repeat is None and latest is not None and latest.number == number:
            self._require_ranks_in_step()
            repeat = latest.repeat + 1
        self._select(Epoch(number, repeat=repeat or 0))

    @property
    def _depends_on_epoch(self) -> bool:
        return self.shuffle or any(clock.draws and clock.own is None for clock in self._followers)

    def _require_ranks_in_step(self) -> None:
        """A pass that was left early may have been a look by one rank, which must not put that rank ahead."""
        shuffles = self.shuffle or any(clock.shuffles and clock.own is None for clock in self._followers)
        if shuffles and not self._last_read_pass.finished and (self.num_replicas > 1 or has_other_ranks()):
            raise RuntimeError(
                f"a pass over this {self._KIND} was left early and nothing has told it a new epoch, so it would "
                "repeat its order or fall out of step with the other ranks. Call its set_epoch before every epoch"
            )

    def _require_one_split(self, reading: Reading) -> None:
        if self.num_replicas > 1 and (reading.loop.splits_batches or reading.has_lightnings_wrapper):
            raise RuntimeError(
                f"{self._KIND} splits the data over {self.num_replicas} ranks, and the framework would split one "
                "rank's share again. Pass num_replicas=1, or keep the loader from accelerator.prepare"
            )
        is_trusted = reading.dataset is not None and reading.loop.trusts_the_sampler(reading.dataset)
        if self.num_replicas == 1 and is_trusted and not reading.has_lightnings_wrapper:
            raise RuntimeError(
                f"Lightning leaves the split to this {self._KIND}, so with num_replicas=1 every rank would read all "
                "the data. Leave num_replicas out"
            )

    def _require_resumable(self, reading: Reading) -> None:
        reading.loop.require_resumable(reading.dataset, reading.restored)
        if self._start and self._restored_by_loader and self._newly_loaded is not None:
            reading.loop.require_room(reading.dataset, self._share(self._start).length)
        elif self._start and not self._restored_by_loader and reading.loop.keeps_first_length:
            raise RuntimeError(
                "after load_state_dict, len() counts what remains of the epoch, and the trainer would cut every "
                "epoch to that length. Leave the sampler's state to a StatefulDataLoader"
            )

    def _on_read(self, current: Pass) -> tuple[Share, Permutation | None]:
        if current is self._open_pass:
            self._pass = current
        if self._is_newly_set and self.shuffle:
            for clock in self._followers:
                clock.require_not_left_behind(self.epoch, is_training=True)
        self._is_newly_set, self._newly_loaded = False, None
        self._last_read, self._last_read_pass = self._epoch, current
        if self._cell is not None:
            self._cell.set(self._epoch)
        share = self._share(self._start)
        key = "order", self.seed, self._epoch.key, share.offset
        return share, Permutation(share.size, *key) if self.shuffle else None

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Record the position after this rank has trained on ``consumed`` samples of the current iteration.

        After a resume, count from the resume. The default is the number of indices handed out, which is refused
        if that includes prefetched batches.
        """
        if consumed is None:
            consumed = self._pass.handed_out
            if consumed and self._is_ahead_of_training() and not _frameworks.is_taking_a_snapshot():
                raise RuntimeError(
                    "this state would count batches that were prefetched and not trained on, so a resume would skip "
                    "them. Call state_dict(consumed=samples_trained_on), or save a StatefulDataLoader"
                )
        consumed = integer("consumed", consumed, 0)
        if consumed > (remaining := self._share(self._start).length):
            expected = f"at most {remaining}, this rank's samples since the epoch began or was resumed"
            raise ValueError(mismatch("consumed", consumed, expected))
        progress = {"seed": self.seed, "epoch": self.epoch, "position": self._position_after(consumed)}
        return {**self._identity(), **progress, **({"repeat": self._epoch.repeat} if self._epoch.repeat else {})}

    def _is_ahead_of_training(self) -> bool:
        if self._reader is not None and (iterator := self._reader()) is not None:
            return torch_loaders.has_undelivered_batches(iterator)
        return self._is_read_ahead and not self._pass.finished

    @errors_unmasked()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the seed, epoch and position from ``state``, so that the next iteration continues from there."""
        if not isinstance(state, Mapping):
            raise TypeError(mismatch("state", state, "a mapping from state_dict()"))
        for name, own in self._identity().items():
            if _field(state, name) != own:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, but this sampler has {name}={own!r}"
                )
        seed = integer("seed", _field(state, "seed"))
        start = integer("position", _field(state, "position"), 0, self._last_position())
        repeat = integer("repeat", state.get("repeat", 0), 0)
        epoch = Epoch(epoch_number(_field(state, "epoch")), Origin.NAMED, repeat)
        reading = Reading.find()
        self._restored_by_loader = reading.restored is not None
        if reading.restored is not None:
            epoch, start = self._reconcile(epoch, start, reading, torch_loaders.pass_was_over(reading.restored))
        self.seed, self._is_newly_set = seed, False
        is_counting = self._epoch.origin is Origin.COUNTED
        self._move_to(epoch, outdated=(epoch.number, start) != (self.epoch, self._start))
        # The state does not say whether its loop calls set_epoch. Until this one does, passes are counted on.
        self._epoch = epoch._replace(origin=Origin.COUNTED) if is_counting else epoch
        self._start, self._newly_loaded = start, epoch.number

    def _reconcile(self, saved: Epoch, start: int, reading: Reading, pass_was_over: bool) -> tuple[Epoch, int]:
        """Choose an epoch and position when a ``StatefulDataLoader`` loads its state, after the loop's set_epoch."""
        is_asked_for = self._is_newly_set or reading.loop.counts_epochs
        if is_asked_for and self.epoch > saved.number:
            return self._epoch, 0
        if self._is_newly_set and self.epoch < saved.number:
            raise _earlier_epoch(self.epoch, saved.number)
        if not pass_was_over:
            return saved, start
        # The loader throws the restored pass away and starts another. A loop that named this epoch has had it all.
        self._loader_will_restart = True
        return (saved, self._last_position()) if is_asked_for else (Epoch(saved.number + 1), 0)

    def _identity(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "sampler": self._KIND, "shuffle": self.shuffle, **self._settings()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}


def _earlier_epoch(asked_for: int, loaded: int) -> RuntimeError:
    return RuntimeError(
        f"the loop is in epoch {asked_for}, but load_state_dict was given a state from epoch {loaded}, so epochs "
        f"would be repeated. Resume the loop with set_epoch({loaded}); under accelerate, call it on the prepared loader"
    )


def _field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"state has no {name!r}: expected the result of state_dict(), but got keys {list(state)}")
    return state[name]
