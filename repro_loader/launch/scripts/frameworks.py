"""What Lightning and accelerate need beyond the general mechanism. Neither is imported here.

The Hugging Face `Trainer` is built on accelerate. Simulated devices and `torchrun`'s variables lead both into the mode
that they have on GPUs.
"""

from __future__ import annotations

import os
import re
from typing import Any

from repro_loader.history.values.fields import is_a
from repro_loader.patching import Patches
from repro_loader.recording.context import here

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")


def adapt_lightning(patches: Patches) -> None:
    def adapt_trainer(module: Any) -> None:
        patches.wrap(module.Trainer, "__init__", _build_trainer)

    def adapt_fabric(module: Any) -> None:
        patches.wrap(module._Connector, "__init__", _build_on_our_ranks)

    def adapt_launch(module: Any) -> None:
        patches.wrap(module.Fabric, "_validate_launched", _launch_if_need_be)

    def adapt_loop(module: Any) -> None:
        patches.wrap(module._TrainingEpochLoop, "_should_check_val_fx", _validate_in_each_pass)

    for package in _TRAINERS:
        patches.after_import(f"{package}.trainer.trainer", adapt_trainer)
        if here.scenario.steps == 1:
            patches.after_import(f"{package}.loops.training_epoch_loop", adapt_loop)
    for package in _FABRICS:
        patches.after_import(f"{package}.connector", adapt_fabric)
        patches.after_import(f"{package}.fabric", adapt_launch)


def _build_trainer(original: Any, trainer: Any, **options: Any) -> None:
    """The sanity check reads two batches, which would be taken for the first epoch of validation."""
    _build_on_our_ranks(original, trainer, **{**options, "num_sanity_val_steps": 0})


def _build_on_our_ranks(original: Any, built: Any, **options: Any) -> None:
    """Lightning takes ranks that `torchrun` has started, if their number is the one that it was asked for."""
    devices, strategy = options.get("devices", "auto"), options.get("strategy", "auto")
    is_one = devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)
    is_one = is_one or (devices == "auto" and options.get("accelerator") == "cpu")
    if not is_one or strategy != "auto" or options.get("num_nodes", 1) > 1:
        nodes = here.scenario.nodes_in_use
        options |= {"devices": here.scenario.ranks // nodes, "num_nodes": nodes}
        if isinstance(strategy, str):
            options["strategy"] = re.sub("_(spawn|fork|notebook)", "", strategy)
    original(built, **options)


def _launch_if_need_be(original: Any, fabric: Any) -> None:
    """A script that is meant for `fabric run` never calls `launch`."""
    if not fabric._launched:
        fabric.launch()


def _validate_in_each_pass(original: Any, loop: Any, *args: Any, **kwargs: Any) -> bool:
    """Validation is due after a certain batch, which a loop that gets only the first one never reaches."""
    return bool(loop._should_check_val_epoch())


def distribute_on_the_cpu() -> None:
    """With no GPU, accelerate takes each rank for a process of its own unless it is told otherwise."""
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def finish_pass(source: Any) -> bool:
    """Do what a wrapper does at the end of a pass that we cut short. Return False if that is not known."""
    if not is_a(source, "accelerate.data_loader", "DataLoaderStateMixin"):
        return is_a(source, "torchdata.stateful_dataloader", "StatefulDataLoader")
    source.iteration = getattr(source, "iteration", 0) + 1  # It seeds the next shuffle.
    source.end()
    return True
