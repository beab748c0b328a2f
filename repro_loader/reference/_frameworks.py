"""What the framework that is calling a piece knows and does not pass on.

Lightning tells only the sampler which epoch it is, and too late after a resume. accelerate tells the dataset on one
process but not on two. torchdata restores a sampler through the method that a program would use. None of them has a
hook for a dataset or a sampler, so these functions look for the framework's own objects on the call stack. They
import no framework, and answer as for a plain loop when they find none.

A forked worker inherits the stack of the moment when it started, which soon goes stale.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_TRAINER = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FIT_LOOP = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_FABRIC_LOADER = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_SAMPLER_WRAPPER = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")
_ACCELERATE = ("accelerate.data_loader",)
_HUGGING_FACE_TRAINER = ("transformers.trainer",)
_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader",)
_LOADERS = ("torch.utils.data.dataloader", *_TORCHDATA)
_DATASET_READERS = ("torch.utils.data._utils.fetch", "torch.utils.data.dataset")
# These packages ask for a loader's length once, and take it for the length of every epoch.
_KEEP_THE_FIRST_LENGTH = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers(modules: tuple[str, ...], method: str | None = None, variable: str = "self") -> Iterator[Any]:
    """Yield ``variable`` of each running function of ``modules``, the nearest first."""
    if not any(module in sys.modules for module in modules):
        return
    for frame in _frames():
        if frame.f_globals.get("__name__") in modules and method in (None, frame.f_code.co_name):
            value = frame.f_locals.get(variable)
            if value is not None:
                yield value


def current_epoch() -> int | None:
    """Return the epoch for which a framework is reading data, if one is."""
    if (prepared := prepared_loader()) is not None:
        # A stateful loader starts reading before its constructor has set the count.
        return int(getattr(prepared, "iteration", 0))
    if (epoch := epoch_about_to_be_set()) is not None:
        return epoch
    if (trainer := lightning_trainer()) is not None:
        return int(trainer.current_epoch)
    for loader in _callers(_FABRIC_LOADER, "__iter__"):
        if passes := getattr(loader, "_num_iter_calls", 0):
            return int(passes) - 1
    return None


def lightning_trainer() -> Any:
    return next(_callers(_TRAINER), None)


def epoch_about_to_be_set() -> int | None:
    """Return the epoch if Lightning is starting its first pass, which it does before it calls ``set_epoch``."""
    for loop in _callers(_FIT_LOOP, "setup_data"):
        epochs = loop.epoch_progress.current
        # A checkpoint from the last step of an epoch counts that epoch as started, but not yet as processed.
        return int(epochs.started if loop.trainer.is_last_batch else epochs.processed)
    return None


def lightning_is_resuming() -> bool:
    return any(loop.restarting for loop in _callers(_FIT_LOOP, "setup_data"))


def resumes_after_a_last_batch() -> bool:
    return any(loop.trainer.is_last_batch for loop in _callers(_FIT_LOOP, "setup_data"))


def resumes_in_mid_epoch() -> bool:
    for loop in _callers(_FIT_LOOP, "setup_data"):
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current
        return bool(epochs.started > epochs.processed and batches.ready and not loop.trainer.is_last_batch)
    return False


def is_evaluating() -> bool:
    trainer = lightning_trainer()
    return trainer is not None and not trainer.training


def lightning_wrapped_the_sampler() -> bool:
    return any(True for _ in _callers(_SAMPLER_WRAPPER))


def is_in_a_trainer() -> bool:
    return any(True for _ in _callers((*_TRAINER, *_HUGGING_FACE_TRAINER)))


def will_keep_this_length() -> bool:
    """Tell whether a framework, and not a program that runs inside it, is the one that called ``len``."""
    for frame in _frames():
        module = _module_of(frame)
        if frame.f_code.co_name != "__len__" and not module.startswith(f"{__package__}."):
            return module.partition(".")[0] in _KEEP_THE_FIRST_LENGTH
    return False


def prepared_loader() -> Any:
    """Return the loader from ``accelerator.prepare`` that is at work."""
    return next((caller for caller in _callers(_ACCELERATE) if hasattr(type(caller), "_update_state_dict")), None)


def accelerate_is_rebuilding(loader: object) -> bool:
    return any(each is loader for each in _callers(_ACCELERATE, "prepare_data_loader", "dataloader"))


def accelerate_splits_batches() -> bool:
    """Tell whether accelerate deals what is being read out to several processes."""
    loader = prepared_loader()
    # The dispatcher has a state; otherwise a wrapper of the stream or of the batch sampler does the dealing.
    dealers = [getattr(loader, "state", None), getattr(loader, "dataset", None), *_callers(_ACCELERATE)]
    return any(
        type(dealer).__module__.startswith("accelerate.") and getattr(dealer, "num_processes", 1) > 1
        for dealer in dealers
    )


def accelerate_forgot_the_epoch() -> bool:
    """Tell whether accelerate is in its epoch 0 although a whole epoch has been trained, as after ``load_state``."""
    if prepared_loader() is None:
        return False
    accelerator = _programs_accelerator()
    loaders = getattr(accelerator, "_dataloaders", [])
    if not loaders or any(getattr(loader, "iteration", 0) for loader in loaders):
        return False
    try:
        steps_in_an_epoch = max(map(len, loaders)) // accelerator.gradient_accumulation_steps
    except TypeError:
        return False
    return bool(_steps_taken(accelerator) >= max(steps_in_an_epoch, 1))


def _programs_accelerator() -> Any:
    for frame in _frames():
        # Reading this function's own variables would put its frame, and so the accelerator, in a cycle.
        if _module_of(frame) != __name__:
            for value in list(frame.f_locals.values()):
                if type(value).__name__ == "Accelerator" and hasattr(value, "_dataloaders"):
                    return value
    return None


def _steps_taken(accelerator: Any) -> int:
    """Return a lower bound. Some optimizers count their steps, and a schedule moves once for each process."""
    counts = [state.get("step", 0) for optimizer in accelerator._optimizers for state in optimizer.state.values()]
    schedules = [getattr(each.scheduler, "last_epoch", 0) for each in accelerator._schedulers]
    return int(max([0, *counts, *(steps // accelerator.num_processes for steps in schedules)]))


def dispatcher_restores_workers() -> bool:
    """Tell whether accelerate is restoring a loader with workers whose batches it deals out from the first rank."""
    loader = prepared_loader()
    is_dispatcher = hasattr(type(loader), "_fetch_batches")
    return is_dispatcher and loader.num_workers > 0 and accelerate_splits_batches()


def expects_to_split_loaders() -> bool:
    """Tell whether a framework runs on several ranks, and would split a ``DataLoader`` over them unasked."""
    if (trainer := lightning_trainer()) is not None:
        connector = getattr(trainer, "_accelerator_connector", None)
        return bool(trainer.world_size > 1 and getattr(connector, "use_distributed_sampler", True))
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state, "_shared_state", {}).get("num_processes", 1) > 1)


def state_being_restored() -> dict[str, Any] | None:
    """Return the whole state that a ``StatefulDataLoader`` is restoring, which it does as it starts a pass."""
    return next((loader.next_iter_state for loader in _callers(_TORCHDATA, "_get_iterator")), None)


def a_loader_is_saving() -> bool:
    """Tell whether a loader is taking a snapshot, which it will match with the batch that is delivered."""
    return any(True for _ in _callers((*_TORCHDATA, f"{__package__}._consumed_state")))


def iterator_with_workers() -> Any:
    """Return the loader's iterator that is at work, if it has workers."""
    return next((caller for caller in _callers(_LOADERS) if getattr(caller, "_num_workers", 0)), None)


def is_prefetching() -> bool:
    return any(True for _ in _callers((*_ACCELERATE, f"{__package__}._prefetcher")))


def has_undelivered_batches(iterator: Any) -> bool:
    return bool(getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0))


def starting_loader() -> Any:
    return next(_callers(_LOADERS, "_get_iterator"), None)


def outermost_dataset() -> Any:
    """Return the outermost of torch's datasets through which the caller is being read, if any."""
    readers = list(_callers(_DATASET_READERS))
    if not readers:
        return None
    is_fetcher = type(readers[-1]).__module__ == "torch.utils.data._utils.fetch"
    return readers[-1].dataset if is_fetcher else readers[-1]
