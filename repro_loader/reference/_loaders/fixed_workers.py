"""Giving each worker a random stream that is fixed for a seed, a rank and an epoch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from .._arguments import epoch_number, integer, mismatch
from .._epochs import repeats
from .._epochs.clock import UNTOLD
from .._epochs.passes import Leader, Pass, Piece, current_pass, leader_of, set_epoch_in
from .._frameworks import Reader, accelerate, find_reader, torch_loaders
from .._parts import forward_epoch
from .._random.generators import iterate_privately, mix, seed_globals
from .._ranks import HasRank, resolve_rank
from .._samplers.base import Dealer

T = TypeVar("T")


class FixedWorkerLoader(DataLoader[T]):
    """A ``DataLoader`` in which batch i goes to worker i mod n, which draws from ``(seed, rank, worker, epoch)``.

    torch already gives each worker a queue and delivers in order. This adds seeds that no earlier iteration can
    shift, and never touches the caller's generators. No workers gives the batches of one worker. Until
    ``set_epoch`` is called, the epoch is the sampler's, the framework's or a count of passes. Other options are
    ``DataLoader``'s, except ``generator`` and ``in_order=False``.
    """

    def __init__(
        self,
        dataset: Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *,
        seed: int = 0,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        self.seed = integer("seed", seed)
        # Lightning rebuilds a loader from its attributes, in order to give it another sampler.
        original = options.get("worker_init_fn")
        if isinstance(original, WorkerSeeder):
            options.update(worker_init_fn=original.user_init, generator=None)
            rank = original._given_rank if rank is None else rank
            if isinstance(rebuilt := options.get("batch_sampler"), ReseedingBatches):
                build = partial(original.type_of_batches, **rebuilt.batching)
                options["batch_sampler"] = build(rebuilt.batches) if rebuilt.batching else rebuilt.batches
        if not options.get("in_order", True):
            raise ValueError(mismatch("in_order", options["in_order"], "True, or timing would decide the order"))
        if (generator := options.pop("generator", None)) is not None:
            raise ValueError(mismatch("generator", generator, "None (pass seed instead)"))
        is_stream = isinstance(dataset, IterableDataset)
        if shuffle and not is_stream and options.get("sampler") is None and options.get("batch_sampler") is None:
            # RandomSampler's order depends on how often it was iterated before.
            options["sampler"], shuffle = Dealer(dataset, 1, seed=self.seed), None
        super().__init__(dataset, batch_size, shuffle, generator=torch.Generator(), **options)
        self.worker_init_fn = self._seeder = WorkerSeeder(self.seed, rank, self.worker_init_fn)
        if self.persistent_workers and (is_stream or self.batch_sampler is None):
            raise ValueError(
                "persistent_workers=True needs a map-style dataset and batching; "
                "use a DataLoader over SeededStream or SeededDataset instead"
            )
        # accelerate builds a plain loader from the parts, so those must do the seeding by themselves, or refuse.
        if self.persistent_workers:
            self._seeder.type_of_batches = type(self.batch_sampler)
            batches = vars(self)["batch_sampler"] = ReseedingBatches(self.batch_sampler)
            batches.seeder = self._seeder
        if not self.num_workers:
            self.collate_fn = partial(_collate_unless_prepared, self.collate_fn)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch here, and on the sampler and dataset."""
        self._seeder._clock.set(number := epoch_number(epoch))
        set_epoch_in(self.batch_sampler, self.sampler, self.dataset, epoch=number)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        reader, seeder = find_reader(torch_loaders.reader_of(self)), self._seeder
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        if reader.trains and seeder.epoch is UNTOLD and not isinstance(sampler, Leader):
            # Lightning starts its first pass before it tells its own sampler the epoch.
            forward_epoch(sampler, epoch=reader.count or 0)
        seeder.is_ready = False
        seeder.begin_pass(reader)
        self.generator.set_state(seeder.base_generator().get_state())
        if self.num_workers:
            return super().__iter__()
        batches = iterate_privately(super().__iter__, seeder._clock.require_trainers_thread, *seeder.key(0))
        seeder.is_ready = False
        repeats.watch(seeder._clock, batches)
        return batches


def _collate_unless_prepared(collate: Callable[[Any], Any], samples: Any) -> Any:
    if accelerate.open_loaders() and find_reader().edits_state:
        raise ValueError(
            "accelerator.prepare turns a FixedWorkerLoader without workers into a plain DataLoader, which "
            "ignores its seed. Pass num_workers=1 or more, or use SeededDataset"
        )
    return collate(samples)


def seed_worker(worker_id: int, *, seed: int | None = None, rank: int | None = None, epoch: int = 0) -> None:
    """Seed ``random``, NumPy and torch from ``(seed, rank, worker_id, epoch)``. Use it as ``worker_init_fn``.

    ``seed`` defaults to the one that torch drew for this worker, which is new each time workers start. ``rank``
    defaults to that of the process that started the worker.
    """
    if seed is None:
        info = get_worker_info()
        if info is None:
            raise ValueError("seed must be given outside a DataLoader worker, but got seed=None")
        seed = info.seed
    worker_id = integer("worker_id", worker_id, 0)
    seed_globals("worker", integer("seed", seed), resolve_rank(rank), worker_id, epoch_number(epoch))


class WorkerSeeder(Piece, HasRank):
    """The ``worker_init_fn``. It also works in a loader that a framework has built from the parts."""

    def __init__(self, seed: int, rank: int | None, user_init: Callable[[int], None] | None) -> None:
        super().__init__(seed)
        self._clock.name = "FixedWorkerLoader"
        self.seed, self.user_init = seed, user_init
        self.rank = rank
        self.epoch = UNTOLD
        self.type_of_batches: Any = None
        # A pass is announced by the loader, by the start of its workers and by its batches. The first one counts.
        self.is_ready = False

    def _check_pass(self, reader: Reader) -> None:
        super()._check_pass(reader)
        self.begin_pass(reader)
        if reader.loader is not None:
            self.is_ready = reader.loader.persistent_workers

    def begin_pass(self, reader: Reader) -> None:
        """Choose the epoch before the workers start, and so before the sampler has."""
        if not self.is_ready:
            self.is_ready, leader = True, leader_of(reader)
            epoch, start = (None, 0) if leader is None else leader._next_position(reader)
            # The loader counts its own passes, whoever else reads the dataset.
            counted = Pass(dataclasses.replace(reader, dataset=self, loader=None)).epoch_of(self._clock)
            # The workers' streams start over in a resumed epoch, so they must be other streams.
            done = start + reader.skipped + torch_loaders.batches_saved(reader.restored)
            self.epoch = (self._clock.own or epoch or counted).later_part(done)
        repeats.watch(self._clock, reader.iterator)

    def key(self, worker_id: int) -> tuple[str, int, int, int, int]:
        return "worker", self.seed, self.rank, worker_id, self.epoch.key

    def base_generator(self) -> torch.Generator:
        """Return the source of ``get_worker_info().seed``, with which datasets seed their own generators."""
        entropy = mix(("base seed", self.seed, self.rank, self.epoch.key), 4)
        return torch.Generator().manual_seed(int.from_bytes(entropy, "little"))

    def __call__(self, worker_id: int) -> None:
        if (current := current_pass()) is not None and current.refusal is not None:
            raise current.refusal
        if (info := get_worker_info()) is not None:
            # This is what torch has drawn already, unless the loader was rebuilt. The class is frozen.
            base_seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.base_generator())
            object.__setattr__(info, "seed", int(base_seed) + worker_id)
        if self.user_init is not None:
            seed_globals("worker init", *self.key(worker_id)[1:])
            self.user_init(worker_id)
        seed_globals(*self.key(worker_id))


class ReseedingBatches:
    """Sends the seeds of a pass along with its batches, for persistent workers.

    torch calls no hook when such a worker starts an epoch. A seed in shared memory could be picked up by a batch
    left over from an abandoned epoch; one that travels through the worker's own queue cannot. Every batch carries
    it, because accelerate may drop any of them.
    """

    seeder: WorkerSeeder

    def __init__(self, batches: Any, **batching: Any) -> None:
        # Lightning builds another from its own sampler and the arguments of a BatchSampler, for a new loader.
        self.batches, self.batching = batches, batching

    def __iter__(self) -> Iterator[Iterable[Any]]:
        seeder = self.seeder
        seeder.begin_pass(find_reader())
        seeder.is_ready = False
        seeds = next(_pass_numbers), seeder.seed, seeder.rank, seeder.epoch.key
        for indices in self.batches:
            yield _SeededBatch(indices, seeds)

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.batches, name)


_pass_numbers = itertools.count()
_latest_in_this_worker: int | None = None


class _SeededBatch(list[Any]):
    """Indices that arrive in a worker as a plain list, and seed it if they are its first of the pass."""

    def __init__(self, indices: Iterable[Any], seeds: tuple[int, int, int, int]) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __getitem__(self, key: Any) -> Any:
        # accelerate's split_batches gives each process a slice.
        value = super().__getitem__(key)
        return _SeededBatch(value, self._seeds) if isinstance(key, slice) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_on_arrival, (list(self), *self._seeds)


def _seed_on_arrival(indices: list[Any], pass_number: int, seed: int, rank: int, epoch_key: int) -> list[Any]:
    global _latest_in_this_worker
    if (info := get_worker_info()) is not None and pass_number != _latest_in_this_worker:
        _latest_in_this_worker = pass_number
        seed_globals("worker", seed, rank, info.id, epoch_key)
    return indices
