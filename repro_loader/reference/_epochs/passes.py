"""One pass of one loader, and the epoch that each piece has in it. The first of these decides:

1. the program's call of the piece's own ``set_epoch``;
2. the loader's reference sampler;
3. the framework's count, or the epoch of torch's ``DistributedSampler``;
4. the latest epoch of a reference sampler or loader that was built over the piece;
5. the number of passes that there have been over the same outermost dataset.

With workers, a pass begins in the rank just before the first one starts, and each takes a copy along. With none, it
begins at the first read.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, get_worker_info

from .._arguments import length_if_any
from .._frameworks import Reader, find_reader, torch_loaders
from .._heritage import Heritage
from .._parts import forward_epoch, parts_of
from . import repeats
from .clock import UNTOLD, Clock, Epoch, Origin, claim_cells


class Piece:
    """Something that a loader reads and that needs the epoch of the pass."""

    # Its seed, if it draws by the positions of its samples, which start at 0 wherever it stands in a dataset.
    _seed_of_positions: int | None = None

    def __init__(self, seed: int | None, *, shuffles: bool = False) -> None:
        self._clock = Clock(type(self).__name__.lstrip("_"), seed, shuffles=shuffles)

    def _check_pass(self, reader: Reader) -> None:
        """Raise if this pass cannot be right. It is called in the rank."""
        if self._clock.draws or isinstance(self, IterableDataset):
            reader.require_sound_resume()


class Leader:
    """A sampler. Its clock gets the epoch of each pass before the first index is handed out."""

    _clock: Clock
    # Whether a Prefetcher reads it ahead of the loop.
    _is_prefetched = False

    def _next_position(self, reader: Reader) -> tuple[Epoch, int]:
        """Return the epoch and the start of the pass that ``reader`` is about to begin, and change nothing."""
        raise NotImplementedError


def pieces_in(root: object) -> Iterator[Piece]:
    return (part for part in parts_of(root) if isinstance(part, Piece))


def pieces_read_by(reader: Reader) -> list[Piece]:
    # A FixedWorkerLoader seeds through worker_init_fn, which accelerate hands on to the loader that it builds.
    return [*pieces_in(reader.dataset), *pieces_in(getattr(reader.loader, "worker_init_fn", None))]


def leader_of(reader: Reader) -> Leader | None:
    return next((part for part in reader.samplers if isinstance(part, Leader)), None)


def next_epoch(latest: Epoch | None, number: int | None, reader: Reader) -> Epoch:
    """Return an epoch that draws afresh after ``latest``, with the loop's ``number`` if it has one."""
    origin = Origin.NAMED if number or reader.has_framework else Origin.COUNTED
    if number is None:
        return Epoch(0, origin) if latest is None else Epoch(latest.number + 1, origin, latest.repeat)
    if reader.restarts is not None or latest is None or latest.number != number or reader.restored:
        return Epoch(number, origin, reader.restarts or 0)
    return Epoch(number, origin, latest.repeat + 1)


class Pass:
    def __init__(self, reader: Reader) -> None:
        pieces, leader = pieces_read_by(reader), leader_of(reader)
        self._clocks = {piece._clock for piece in pieces if piece is not getattr(reader.loader, "worker_init_fn", None)}
        # What each piece had been told when workers started, or else at its first read.
        self._told = {clock: clock.cell.get() for clock in self._clocks if torch_loaders.has_workers(reader.iterator)}
        self.token = object()
        self._rounds: Counter[object] = Counter()
        # A sampler restores its state, and so learns its epoch, after the workers have started.
        self.epoch: Epoch | None = None
        self._leaders_cell = None if leader is None else leader._clock.cell
        self._is_recount = False
        self._can_be_saved = reader.can_be_saved and not reader.has_framework
        self._is_persistent = getattr(reader.loader, "persistent_workers", False)
        # The outermost piece, if that is to give its iterator a state.
        saves = reader.can_be_saved and not reader.edits_state and not torch_loaders.lacks_stream_state(reader.restored)
        self.saves_position_of = reader.dataset._clock if saves and isinstance(reader.dataset, Piece) else None
        self._fetcher: weakref.ref[Any] | None = None
        # A refusal waits for the first read, since an exception in a fork hook would be ignored.
        self.refusal: Exception | None = None
        try:
            for piece in pieces:
                piece._clock.begin_pass()
                piece._check_pass(reader)
            _require_distinct_seeds(reader.dataset)
            if leader is None:
                self.epoch = self._count(reader)
        except Exception as error:
            self.refusal = error.with_traceback(None)

    def _count(self, reader: Reader) -> Epoch:
        """Choose the epoch of a loader that has no reference sampler."""
        count, dataset = reader.loops_number(), reader.dataset
        _, latest = _latest.get(id(dataset), (None, None))
        epoch = next_epoch(latest, count, reader)
        is_guess = reader.restarts is None
        if is_guess and latest is None and not epoch.number:
            # Every outermost dataset counts from 0, so those over the same pieces must be kept apart.
            epoch = epoch._replace(repeat=max((clock.datasets_seen for clock in self._clocks), default=0))
        self._is_recount = is_guess and latest is not None and (epoch.repeat > 0 or epoch.origin is Origin.COUNTED)
        for clock in self._clocks:
            clock.datasets_seen += latest is None
            if count is not None:
                clock.require_own_epoch_to_move(count, reader)
            if is_guess and not epoch.key and clock.draws and clock.cell.get() is None:
                repeats.doubt(clock, reader)
        if self._is_persistent and any(clock.draws and clock.cell.get() is None for clock in self._clocks):
            _require_a_batch_for_each_worker(reader)
        if not reader.restores_finished_pass and type(dataset).__weakrefoffset__:
            # An entry goes with its dataset, whose id may be used again.
            _latest[id(dataset)] = weakref.ref(dataset, partial(_latest.pop, id(dataset))), epoch
        return epoch

    def epoch_of(self, clock: Clock) -> Epoch:
        # A piece may also have been built during the pass, or be hidden in a closure.
        is_in_sight = clock in self._clocks
        if self.refusal is not None and (is_in_sight or (clock.draws and clock.cell.get() is None)):
            # A copy is raised, or the pass would hold the traceback and with it the loader.
            raise type(self.refusal)(*self.refusal.args)
        epoch = self.epoch = self._loaders_epoch()
        told = self._told.setdefault(clock, clock.cell.get()) if is_in_sight else clock.cell.get()
        is_counted = epoch.origin is Origin.COUNTED and self._leaders_cell is None
        if told is not None and (told.origin is Origin.SET or is_counted or not is_in_sight):
            return told
        if self._is_recount:
            clock.require_countable(can_be_saved=self._can_be_saved)
        return epoch

    def _loaders_epoch(self) -> Epoch:
        return self.epoch or (self._leaders_cell and self._leaders_cell.get()) or UNTOLD

    def read_stream(self, clock: Clock, items: Callable[[Epoch], Iterator[Any]]) -> Iterator[Any]:
        """A dataset may read a stream several times in one pass, or build it anew, and each time it draws afresh."""
        epoch, stream = self.epoch_of(clock), clock if clock in self._clocks else (clock.name, clock.seed)
        yield from items(epoch if epoch.origin is Origin.SET else epoch.later_part(self._rounds[stream]))
        self._rounds[stream] += 1
        self._told.pop(clock, None)

    def _follow_fetcher(self) -> None:
        """Move a persistent worker on to its next pass. It counts those that no sampler names."""
        if (fetcher := torch_loaders.running_fetcher()) is None:
            return
        if self._fetcher is not None and self._fetcher() is not fetcher:
            previous = self.epoch or UNTOLD
            self.epoch = None if self._leaders_cell else previous._replace(number=previous.number + 1)
            self._is_recount = self._leaders_cell is None and previous.origin is Origin.COUNTED
            self.token, self._told, self._rounds = object(), {}, Counter()
        self._fetcher = weakref.ref(fetcher)


def _require_distinct_seeds(dataset: object) -> None:
    # Other containers, such as StackDataset, may share a seed on purpose to pair an image with its mask.
    for whole in (part for part in parts_of(dataset) if isinstance(part, ConcatDataset | ChainDataset)):
        members = whole.datasets if isinstance(whole.datasets, list | tuple) else ()
        first_with_seed: dict[int | None, tuple[int, Piece]] = {}
        for number, piece in ((number, piece) for number, each in enumerate(members) for piece in pieces_in(each)):
            earlier, other = first_with_seed.setdefault(seed := piece._seed_of_positions, (number, piece))
            # Two subsets of one piece keep its indices, and so their own draws.
            if seed is not None and earlier != number and (other is not piece or members[earlier] is members[number]):
                raise ValueError(
                    f"members {earlier} and {number} of a {type(whole).__name__} both draw from seed={seed}, so their "
                    "samples would get the same random numbers in pairs. Give each its own seed, or wrap the whole"
                )


def _require_a_batch_for_each_worker(reader: Reader) -> None:
    left = (length_if_any(reader.indices) or 0) - torch_loaders.batches_saved(reader.restored)
    misses_a_pass = left < reader.loader.num_workers and not isinstance(reader.dataset, IterableDataset)
    if reader.restored and (misses_a_pass or reader.restores_finished_pass):
        raise RuntimeError(
            "persistent workers would miscount the epochs after this resume at the end of a pass. Call the "
            "dataset's set_epoch before every epoch, or use a reference sampler"
        )


# By the id of each outermost dataset that has been read, a reference to it and the epoch of its latest pass.
_latest: dict[int, tuple[object, Epoch]] = {}
_passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()


def current_pass() -> Pass | None:
    """Return the pass that is being read, if a loader is at work."""
    if get_worker_info() is not None:
        if (current := _workers_pass.inherited) is None:
            current = _workers_pass.inherited = Pass(Reader())
            current.refusal = RuntimeError("no epoch reaches a worker that alone imports the pieces. Call set_epoch")
        if current._is_persistent:
            current._follow_fetcher()
        return current
    if (iterator := torch_loaders.running_iterator()) is None:
        return None
    return _passes.get(iterator) or _passes.setdefault(iterator, Pass(find_reader()))


def set_epoch_in(*roots: object, epoch: int) -> None:
    """Pass the program's epoch on, also to the pieces in containers that have no ``set_epoch``."""
    forward_epoch(*roots, epoch=epoch)
    for piece in (piece for root in roots for piece in pieces_in(root)):
        take_epoch(piece._clock, epoch)


def take_epoch(clock: Clock, number: int) -> None:
    """Give a piece the program's epoch. In a worker it holds at once, and in the rank from the next pass on."""
    if get_worker_info() is not None and _workers_pass.inherited is not None:
        _workers_pass.inherited._told.pop(clock, None)
    for iterator, current in list(_passes.items()) if clock.draws and get_worker_info() is None else ():
        if clock in current._clocks and (clock.own or current._loaders_epoch()).number != number:
            torch_loaders.require_in_time(f"set_epoch({number})", clock.name, iterator)
    clock.set(number)


def _pass_of_starting_worker() -> Pass | None:
    claim_cells()
    is_starting = get_worker_info() is None and torch_loaders.has_workers(torch_loaders.running_iterator())
    return current_pass() if is_starting else None


_workers_pass = Heritage(_pass_of_starting_worker)
