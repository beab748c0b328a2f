"""Lightning's ``Trainer`` and Fabric.

Both call ``set_epoch`` on the sampler alone, and the ``Trainer`` starts its first pass before that call and before
any training callback. So a pass reads their count as it begins.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from .._arguments import length_if_any
from .._checkpoints import has_state
from .._ranks import Replica, has_other_ranks
from . import torch_loaders
from .lookup import running
from .loop import Loop

_TRAINER = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FIT_LOOP = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_FABRIC_LOADER = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_EPOCH_SETTER = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")


def is_passing_its_count() -> bool:
    return running(_EPOCH_SETTER, "_set_sampler_epoch", "dataloader") is not None


@contextmanager
def errors_unmasked() -> Iterator[None]:
    """Let an error from the first ``iter(loader)`` reach the user.

    Lightning would go on to tear down a fetcher that never started, and raise "Please call iter(combined_loader)
    first" in its place.
    """
    try:
        yield
    except Exception:
        if (loop := running(_FIT_LOOP, "setup_data")) is not None:
            loop._data_fetcher = None
        raise


def find() -> Loop | None:
    if (loader := running(_FABRIC_LOADER, "__iter__")) is not None:
        return FabricLoop(loader)
    return None if (trainer := running(_TRAINER)) is None else LightningLoop(trainer)


class FabricLoop(Loop):
    def __init__(self, loader: Any) -> None:
        self._passes = int(loader._num_iter_calls)

    def count(self) -> int:
        return self._passes - 1

    def trusts_the_sampler(self, dataset: object) -> bool:
        return has_other_ranks()


class LightningLoop(Loop):
    counts_epochs = True

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_setting_up = self.tells_sampler_late = running(_FIT_LOOP, "setup_data") is not None
        self.is_training = bool(trainer.training or self._is_setting_up)
        self.keeps_first_length = self.is_training
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self.would_split_samplers = replicas > 1 and trainer._accelerator_connector.use_distributed_sampler

    def count(self) -> int:
        if not self._is_setting_up:
            return int(self._trainer.current_epoch)
        epochs = self._trainer.fit_loop.epoch_progress.current
        # A checkpoint from the last step of an epoch counts that epoch as started, but not yet as processed.
        return int(epochs.started if self._trainer.is_last_batch else epochs.processed)

    def restarts(self, dataset: object) -> int | None:
        """Of several training loaders, the shorter ones are started again until the longest ends."""
        if not self.is_training:
            return 0
        if (loader := self._loader_of(dataset)) is None:
            return None
        return self._batches_done() // (length_if_any(loader) or 1)

    def trusts_the_sampler(self, dataset: object) -> bool:
        trainer = self._trainer
        loaders = _flattened([trainer.train_dataloader, trainer.val_dataloaders, trainer.test_dataloaders])
        return self.would_split_samplers and any(getattr(each, "dataset", None) is dataset for each in loaders)

    def require_resumable(self, dataset: object, restored: dict[str, Any] | None) -> None:
        if not self._is_resuming() or (loader := self._loader_of(dataset)) is None:
            return
        is_unfinished = restored is not None and not torch_loaders.pass_was_over(restored)
        if is_unfinished and self._trainer.is_last_batch and isinstance(dataset, IterableDataset):
            raise RuntimeError(
                "Lightning saved this StatefulDataLoader before it had seen the end of its stream, so the resumed "
                "epoch would be empty. Resume from this checkpoint with a plain DataLoader"
            )
        if self._batches_done() and not (has_state(loader) and length_if_any(loader)):
            raise RuntimeError(
                "Lightning is resuming in mid-epoch, which would repeat or skip batches of a loader that lacks a "
                "state or a length. Use a StatefulDataLoader over data with a __len__, or save between epochs"
            )
        batch_sampler = getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
        is_ours = isinstance(sampler, Replica)
        shuffles_by_epoch = isinstance(sampler, DistributedSampler) and not is_ours and sampler.shuffle
        if shuffles_by_epoch and self._batches_done() and self.count():
            raise RuntimeError(
                f"Lightning restores the loader before it calls set_epoch on its {type(sampler).__name__}, so the "
                "rest of this epoch would be that of another order. Give the loader a reference sampler"
            )

    def require_room(self, dataset: object, samples: int) -> None:
        if (loader := self._loader_of(dataset)) is None or not self._batches_done():
            return
        batch_sampler = getattr(loader, "batch_sampler", None)
        size = 1 if batch_sampler is None else getattr(batch_sampler, "batch_size", None)
        if size is None:
            return
        batches = samples // size if getattr(batch_sampler, "drop_last", False) else -(-samples // size)
        longest = max(length_if_any(each) or 0 for each in self._loaders())
        done = self._batches_done() if len(loader) == longest else self._batches_done() % len(loader)
        if batches and done + batches > len(loader):
            raise RuntimeError(
                f"Lightning goes on from batch {done} and ends the epoch at batch {len(loader)}, but {batches} remain. "
                "Resume with the saved run's ranks and batch size, and change them at a checkpoint between epochs"
            )

    def _is_resuming(self) -> bool:
        loop = self._trainer.fit_loop
        return bool(self.is_training and (loop if self._is_setting_up else loop.epoch_loop).restarting)

    def _batches_done(self) -> int:
        if self._is_setting_up and (self._trainer.is_last_batch or not self._is_resuming()):
            return 0
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.current.ready)

    def _loaders(self) -> list[Any]:
        return list(_flattened(self._trainer.train_dataloader))

    def _loader_of(self, dataset: object) -> Any:
        found = (each for each in self._loaders() if each is dataset or getattr(each, "dataset", None) is dataset)
        return next(found, None) if dataset is not None and self.is_training else None


def _flattened(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, dict | list | tuple):
        for member in loaders.values() if isinstance(loaders, dict) else loaders:
            yield from _flattened(member)
    else:
        yield loaders
