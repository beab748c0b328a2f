"""A loader whose output is fixed for a given seed, rank, worker count and epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._arguments import epoch_number, integer, mismatch
from .._epochs import repeats
from .._epochs.clock import UNTOLD
from .._epochs.passes import Leader, set_epoch_in
from .._frameworks import accelerate, find_reader
from .._parts import forward_epoch
from .._random.generators import iterate_privately
from .._samplers.base import Dealer
from .worker_seeds import ReseedingBatches, WorkerSeeder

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

    @property
    def rank(self) -> int:
        return self._seeder.rank

    @property
    def epoch(self) -> int:
        return (self._seeder._clock.own or self._seeder.epoch).number

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch here, and on the sampler and dataset."""
        self._seeder._clock.set(epoch_number(epoch))
        set_epoch_in(self.batch_sampler, self.sampler, self.dataset, epoch=self.epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        reader, seeder = find_reader(self.dataset, accelerate.indices_of(self)), self._seeder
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
