"""What the samplers share: each deals the order of a dataset out to a group of ranks, and can resume it."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Sampler

from .._arguments import TAILS, Tail, boolean, epoch_number, integer, length, mismatch, require_choice
from .._epochs import repeats
from .._epochs.clock import Clock, Epoch, Origin
from .._epochs.passes import Leader, pieces_in, pieces_read_by
from .._frameworks import Reader, find_reader, torch_loaders
from .._random.permutation import Permutation
from .._ranks import Replica, fetch_seed, has_other_ranks, in_process_group, offer_seed
from .._splits import require_one_split
from .progress import Pass, Progress, Share

STATE_FORMAT = 1
_PREFETCHED = (
    "this state counts batches that were prefetched and not trained on, so a resume would skip them. "
    "Call state_dict(consumed=samples_trained_on), or save a StatefulDataLoader"
)


def share_of(size: int, readers: int, reader: int, tail: Tail) -> int:
    """Count what ``reader`` gets when ``size`` items are dealt out in turn."""
    rounds, left_over = divmod(size, readers)
    return rounds + {"pad": left_over > 0, "drop": 0, "exact": reader < left_over}[tail]


def require_a_full_round(size: int, num_replicas: int, tail: Tail) -> None:
    if tail == "drop" and 0 < size < num_replicas:
        raise ValueError(f"tail='drop' would drop all {size} samples with num_replicas={num_replicas}; use tail='pad'")


class Dealer(Replica, Leader, Sampler[int]):
    """A ``DistributedSampler`` that does not derive from torch's, so that Lightning splits it as any other."""

    # Stored in states, so it must outlive any renaming or subclassing.
    _KIND = "DistributedSampler"

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        *,
        tail: Tail = "pad",
    ) -> None:
        members = self._members(dataset)
        self._sizes = [length(name, member) for name, member in members.items()]
        self._followers = [piece._clock for member in members.values() for piece in pieces_in(member)]
        require_choice("tail", tail, TAILS)
        self.tail, self.shuffle = tail, boolean("shuffle", shuffle)
        self._take_place(num_replicas, rank)
        self._seed = (torch.initial_seed() if shuffle else 0) if seed is None else integer("seed", seed)
        self._has_own_seed, self._is_settled = seed is not None, False
        self._key_of_seed: str | None = None
        self._progress, self._clock = Progress(), Clock(self._KIND, seed or 0)
        # The iterator of the latest pass, if that is read ahead of the loop.
        self._reads_ahead: weakref.ref[Any] | None = None
        # The latest answer of len(), if a loaded position made it short.
        self._short_length: int | None = None
        if self._place is not None:
            self._settle()

    def _members(self, dataset: Any) -> dict[str, Any]:
        """Return the datasets that get a group of ranks each, by the names that an error gives them."""
        return {"dataset": dataset}

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return (self.num_replicas,)

    def _settle(self) -> None:
        """Do what needs the rank count. A constructor calls this if the count is known, and else the first use."""
        self._last_position()
        if self._is_settled or not self.shuffle or self.num_replicas == 1:
            return
        # With fewer replicas than ranks, the first rank may never build the sampler.
        if in_process_group() and self.num_replicas == torch.distributed.get_world_size():
            self._key_of_seed = offer_seed(f"{self._KIND} {sorted(self._settings().items())}", self._seed)
        elif not self._has_own_seed:
            raise ValueError(
                f"seed=None needs a process group of num_replicas={self.num_replicas} ranks to agree in; "
                "pass one seed on every rank, such as sync_random_seed(group=...)"
            )
        self._is_settled = True

    @property
    def seed(self) -> int:
        self._settle()
        if self._key_of_seed is not None:
            self.seed = fetch_seed(self._key_of_seed)
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed, self._has_own_seed, self._key_of_seed = integer("seed", seed), True, None

    @property
    def epoch(self) -> int:
        return self._progress.current().epoch.number

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _share(self, start: int) -> Share:
        """Return what this rank has to yield from the position ``start`` on. A position counts rounds."""
        group, place, groups = 0, self.rank, self.group_sizes
        while place >= groups[group]:
            group, place = group + 1, place - groups[group]
        size, ranks = self._sizes[group], groups[group]
        rounds = min(self._last_position(), share_of(size, ranks, place, self.tail))
        return Share(size, start * ranks + place, ranks, max(rounds - start, 0), offset=sum(self._sizes[:group]))

    def _position_after(self, start: int, consumed: int) -> int:
        return start + consumed

    def _last_position(self) -> int:
        require_a_full_round(self._sizes[0], self.num_replicas, self.tail)
        return share_of(self._sizes[0], self.num_replicas, 0, self.tail)

    def _settings(self) -> dict[str, Any]:
        """Return what must be the same for a saved position to mean the same."""
        return {"size": self._sizes[0], "num_replicas": self.num_replicas, "tail": self.tail}

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch, also for the reference pieces in the dataset. A position loaded for it is kept."""
        number, begun = epoch_number(epoch), self._progress.latest
        if self._reads_ahead is not None and number not in (begun.epoch.number, begun.count):
            torch_loaders.require_in_time(f"set_epoch({number})", self._KIND, self._reads_ahead())
        self._progress.tell(number)
        self._lead_followers(self._progress.current().epoch._replace(origin=Origin.NAMED))

    def _lead_followers(self, epoch: Epoch) -> None:
        for clock in self._followers if epoch.origin is Origin.NAMED else ():
            clock.follow(epoch)

    def __len__(self) -> int:
        """Count this rank's indices: after the program's own ``load_state_dict``, those that remain."""
        current = self._progress.current()
        start = 0 if current.is_restored else current.start
        self._short_length = self._share(start).length if start else None
        return self._share(start).length

    def __iter__(self) -> Iterator[int]:
        self._settle()
        self._progress.note_restore(find_reader())
        # A loader asks for several iterators and reads one, so a pass begins only with its first index.
        return itertools.chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[Iterator[int]]:
        current = self._begin_pass(find_reader())
        self._clock.cell.set(current.epoch)
        share = self._share(current.start)
        key = "order", self.seed, current.epoch.key, share.offset
        yield from current.blocks(share, Permutation(share.size, *key) if self.shuffle else None)

    def _next_position(self, reader: Reader) -> tuple[Epoch, int]:
        current = self._progress.next_pass(reader, self._last_position())
        return current.epoch, current.start

    def _begin_pass(self, reader: Reader) -> Pass:
        progress, before = self._progress, self._progress.latest
        if reader.restores_finished_pass:
            return Pass(before.epoch, before.start)
        current = progress.next_pass(reader, self._last_position())
        require_one_split(self, reader)
        self._require_right_resume(current, before, reader)
        if progress.programs_number(reader) is None and reader.restarts is None and not current.is_loaded:
            self._require_fresh_order(current, before, reader)
        for clock in self._followers if current.epoch.origin is Origin.NAMED else ():
            clock.require_own_epoch_to_move(current.epoch.number, reader)
        # A loader that drops a short last batch may never ask for it.
        dropped = reader.indices.batch_size - 1 if getattr(reader.indices, "drop_last", False) else 0
        current.length = self._share(current.start).length - dropped
        progress.begin(current, reader)
        self._lead_followers(current.epoch)
        is_ahead = torch_loaders.has_workers(reader.iterator) or reader.edits_state or self._is_prefetched
        self._reads_ahead = weakref.ref(self if reader.iterator is None else reader.iterator) if is_ahead else None
        return current

    def _require_right_resume(self, current: Pass, before: Pass, reader: Reader) -> None:
        reader.require_sound_resume()
        remaining = self._share(current.start).length
        if current.is_restored and reader.room is not None and remaining > reader.room:
            raise RuntimeError(
                f"Lightning ends this epoch after {reader.room} more samples, but {remaining} remain. Resume with the "
                "saved run's ranks and batch size, and change them at a checkpoint between epochs"
            )
        if current.start and not current.is_restored and reader.trains:
            raise RuntimeError(
                "after load_state_dict, len() counts what remains of the epoch, and the trainer would cut every "
                "epoch to that length. Leave the sampler's state to a StatefulDataLoader"
            )
        if before.is_loaded and before.counts_prefetched and not before.is_restored:
            raise RuntimeError(_PREFETCHED)
        if before.start and not before.is_finished and before.has_begun:
            self._short_length = None
        elif self._short_length and not before.start and before.has_begun and not before.is_finished:
            raise RuntimeError(
                f"the last epoch was left early, and len() was last asked when {self._short_length} samples remained "
                "of the resumed one, so the loop seems to cut every epoch short. Ask len(loader) in every epoch"
            )

    def _require_fresh_order(self, current: Pass, before: Pass, reader: Reader) -> None:
        """Guard a pass whose epoch is only a count of passes."""
        followers = [piece._clock for piece in pieces_read_by(reader) if piece._clock.own is None]
        shuffles = self.shuffle or any(clock.shuffles for clock in followers)
        is_counted = current.epoch.repeat or current.epoch.origin is Origin.COUNTED
        # A pass that was left early may have been a look by one rank, which must not put that rank ahead.
        was_left = before.has_begun and not before.is_finished and reader.dataset is not None
        if shuffles and is_counted and was_left and (self.num_replicas > 1 or has_other_ranks()):
            raise RuntimeError(
                f"a pass over this {self._KIND} was left early and nothing has told it a new epoch, so it would "
                "repeat its order or fall out of step with the other ranks. Call its set_epoch before every epoch"
            )
        if not current.epoch.key and not before.has_begun and (shuffles or any(clock.draws for clock in followers)):
            repeats.doubt(self._clock, reader)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Record the position after this rank has trained on ``consumed`` samples of the current iteration.

        After a resume, count from the resume. The default is the number of indices handed out, which is refused
        if that includes prefetched batches.
        """
        current, notes = self._progress.current(), {}
        if consumed is None:
            consumed = current.handed_out
            if consumed and self._is_ahead_of_training():
                notes["prefetched"] = 1
        consumed = integer("consumed", consumed, 0)
        if consumed > (remaining := self._share(current.start).length):
            expected = f"at most {remaining}, this rank's samples since the epoch began or was resumed"
            raise ValueError(mismatch("consumed", consumed, expected))
        if current.epoch.repeat:
            notes["repeat"] = current.epoch.repeat
        position = self._position_after(current.start, consumed)
        return {**self._identity(), "seed": self.seed, "epoch": current.epoch.number, "position": position, **notes}

    def _is_ahead_of_training(self) -> bool:
        """A stateful loader matches a state with its batch, so there the refusal waits to see who loads it."""
        if self._reads_ahead is None:
            return False
        iterator = self._reads_ahead()
        is_delivered = not torch_loaders.has_undelivered_batches(iterator)
        if is_delivered and (self._progress.latest.is_finished or torch_loaders.has_workers(iterator)):
            return False
        if not hasattr(iterator, "state_dict"):
            raise RuntimeError(_PREFETCHED)
        return True

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the seed, epoch and position from ``state``, so that the next iteration continues from there."""
        if not isinstance(state, Mapping):
            raise TypeError(mismatch("state", state, "a mapping from state_dict()"))
        for name, own in self._identity().items():
            if _field(state, name) != own:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, but this sampler has {name}={own!r}"
                )
        start = integer("position", _field(state, "position"), 0, self._last_position())
        epoch = Epoch(epoch_number(_field(state, "epoch")), repeat=integer("repeat", state.get("repeat", 0), 0))
        if self._reads_ahead is not None:
            torch_loaders.require_in_time("load_state_dict", self._KIND, self._reads_ahead())
        self.seed = _field(state, "seed")
        self._progress.load(Pass(epoch, start, is_loaded=True, counts_prefetched="prefetched" in state))
        self._lead_followers(epoch)

    def _identity(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "sampler": self._KIND, "shuffle": self.shuffle, **self._settings()}

    def __getstate__(self) -> dict[str, Any]:
        # The copy may be used where there is no store to fetch the seed from.
        seed = self._seed if self._key_of_seed is None else self.seed
        return {**vars(self), "_seed": seed, "_reads_ahead": None}


def _field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"state has no {name!r}: expected the result of state_dict(), but got keys {list(state)}")
    return state[name]
