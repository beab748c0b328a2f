"""Lightning's ``Trainer`` and Fabric, through their public attributes.

Both call ``set_epoch`` on the sampler alone, and the ``Trainer`` starts its first pass before that call and before
any training callback. So a pass reads the ``Trainer``'s progress as it begins.
"""

from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from .._arguments import length_if_any
from .._parts import has_state
from .._ranks import Replica, has_other_ranks
from .lookup import running
from .torch_loaders import Reader

_TRAINER = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def describe(reader: Reader) -> None:
    sampler = getattr(reader.indices, "sampler", reader.indices)
    if running(_FABRIC, having="dataset") is not None:
        # Fabric has just given its count to the sampler, if that keeps one.
        reader.count = getattr(sampler, "epoch", None) if hasattr(sampler, "set_epoch") else None
        reader.has_framework, reader.needs_split = True, has_other_ranks()
    elif (trainer := running(_TRAINER, having="fit_loop")) is not None:
        _describe_trainer(reader, trainer, sampler)
    # Both put this around a sampler that is no DistributedSampler.
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):
        reader.splits, reader.needs_split = True, False


def _describe_trainer(reader: Reader, trainer: Any, sampler: object) -> None:
    reader.has_framework, reader.trains, reader.count = True, trainer.training, trainer.current_epoch
    own = trainer.train_dataloader if trainer.training else [trainer.val_dataloaders, trainer.test_dataloaders]
    loaders = _flattened(own)
    loader = next((each for each in loaders if getattr(each, "dataset", each) is reader.dataset), None)
    reader.needs_split = loader is not None and (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1) > 1
    if not trainer.training:
        reader.restarts = 0
        return
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if trainer.is_last_batch:
        # A checkpoint from the last step of an epoch counts that epoch as started, but not yet as processed.
        reader.count, done = max(trainer.fit_loop.epoch_progress.current.started, trainer.current_epoch), 0
    if loader is None:
        return
    # Of several training loaders, the shorter ones are started again until the longest ends.
    batches = length_if_any(loader)
    reader.restarts, done_in_round = divmod(done, batches or 1)
    if size := done_in_round and getattr(reader.indices, "batch_size", 1 if reader.indices is sampler else None):
        reader.room = (batches - done_in_round) * size + (size - 1) * getattr(reader.indices, "drop_last", False)
    if trainer.ckpt_path and not trainer.optimizers:
        reader.refusal = (
            "estimated_stepping_batches has started the loader before Lightning has restored its progress, so the "
            "resumed epoch would be the first one again. Count the steps from the dataset's length, or set max_steps"
        )
    elif trainer.fit_loop.epoch_loop.restarting:
        reader.refusal = _fault_of_resume(reader, loader, sampler, done=done, was_last_step=trainer.is_last_batch)


def _fault_of_resume(reader: Reader, loader: Any, sampler: object, *, done: int, was_last_step: bool) -> str | None:
    is_unfinished = reader.restored and not reader.restores_finished_pass
    if was_last_step and is_unfinished and isinstance(reader.dataset, IterableDataset):
        return (
            "Lightning saved this StatefulDataLoader before it had seen the end of its stream, so the resumed "
            "epoch would be empty. Resume from this checkpoint with a plain DataLoader"
        )
    if done and not (has_state(loader) and length_if_any(loader)):
        return (
            "Lightning is resuming in mid-epoch, which would repeat or skip batches of a loader that lacks a "
            "state or a length. Use a StatefulDataLoader over data with a __len__, or save between epochs"
        )
    is_torchs = isinstance(sampler, DistributedSampler) and not isinstance(sampler, Replica)
    if done and reader.count and is_torchs and getattr(sampler, "shuffle", False):
        return (
            f"Lightning restores the loader before it calls set_epoch on its {type(sampler).__name__}, so the "
            "rest of this epoch would be that of another order. Give the loader a reference sampler"
        )
    return None


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict | list | tuple):
        members = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for member in members for loader in _flattened(member)]
    return [] if loaders is None else [loaders]
