"""A loader whose output is fixed for a given seed, rank, worker count and epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._arguments import epoch_number, integer, mismatch
from .._epochs.epoch import Epoch
from .._epochs.passes import lead
from .._epochs.reading import Leader, Reading
from .._frameworks import accelerate, running_loop
from .._frameworks.lightning import errors_unmasked
from .._parts import forward_epoch, forward_epoch_to_parts
from .._random.generators import ThreadCheck, iterate_privately
from .._samplers.distributed import Dealer
from .worker_seeds import ReseedingBatches, WorkerSeeder

T = TypeVar("T")


class FixedWorkerLoader(DataLoader[T]):
    """A ``DataLoader`` in which batch i goes to worker i mod n, which draws from ``(seed, rank, worker, epoch)``.

    torch already gives each worker a queue and delivers in order. This adds seeds that no earlier iteration can
    shift, and never touches the caller's generators. No workers gives the batches of one worker. Until
    ``set_epoch`` is called, the epoch is the sampler's, the framework's or a count of passes.
    Other options are ``DataLoader``'s, except
    ``generator`` and ``in_order=False``.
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
        if not options.get("in_order", True):
            raise ValueError(mismatch("in_order", options["in_order"], "True, or timing would decide the order"))
        if (generator := options.pop("generator", None)) is not None:
            raise ValueError(mismatch("generator", generator, "None (pass seed instead)"))
        is_stream = isinstance(dataset, IterableDataset)
        if shuffle and not is_stream and options.get("sampler") is None and options.get("batch_sampler") is None:
            # RandomSampler's order depends on how often it was iterated before.
            options["sampler"], shuffle = Dealer(dataset, 1, 0, seed=self.seed), None  # type: ignore[arg-type]
        super().__init__(dataset, batch_size, shuffle, generator=torch.Generator(), **options)
        self._seeder = WorkerSeeder(self.seed, rank, self.worker_init_fn)
        if isinstance(original, WorkerSeeder) and rank is None:
            self._seeder.rank = original._given_rank
        self.worker_init_fn = self._seeder
        self._check_thread = ThreadCheck("FixedWorkerLoader without workers")
        if self.persistent_workers and (is_stream or self.batch_sampler is None):
            raise ValueError(
                "persistent_workers=True needs a map-style dataset and batching; "
                "use a DataLoader over SeededStream or SeededDataset instead"
            )

    @property
    def rank(self) -> int:
        return self._seeder.rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._seeder.rank = rank

    @property
    def epoch(self) -> int:
        return (self._seeder._clock.own or self._seeder.epoch).number

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._seeder._clock.set(epoch_number(epoch))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch here, and on the sampler and dataset."""
        self.epoch = epoch
        forward_epoch_to_parts(self, self.epoch)
        lead(self.dataset, Epoch(self.epoch))
        self._check_thread.trust_this_thread()

    @property
    def batch_sampler(self) -> Any:
        # accelerate builds a plain loader from the parts, so those must do the seeding by themselves.
        if not accelerate.is_rebuilding(self):
            return vars(self)["batch_sampler"]
        if not self.num_workers:
            raise ValueError(
                "accelerator.prepare turns a FixedWorkerLoader without workers into a plain DataLoader, which "
                "ignores its seed. Pass num_workers=1 or more, or use SeededDataset"
            )
        return self._reseeding(vars(self)["batch_sampler"])

    @batch_sampler.setter
    def batch_sampler(self, batches: Any) -> None:
        vars(self)["batch_sampler"] = batches

    @property
    def _index_sampler(self) -> Any:
        return self._reseeding(super()._index_sampler)

    def _reseeding(self, batches: Any) -> Any:
        return ReseedingBatches(batches, self._seeder) if self.persistent_workers else batches

    @errors_unmasked()
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        reading = Reading(running_loop(), self.dataset, super()._index_sampler)
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        if reading.loop.tells_sampler_late and not isinstance(sampler, Leader):
            forward_epoch(sampler, reading.loop.count() or 0)
        self._seeder.is_ready = False
        self._seeder.begin_pass(reading)
        self.generator.set_state(self._seeder.base_generator().get_state())
        if self.num_workers:
            return super().__iter__()
        self._seeder.is_ready = False
        return iterate_privately(super().__iter__, self._check_thread, *self._seeder.key(0))
