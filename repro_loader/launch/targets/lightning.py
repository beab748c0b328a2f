"""Get the training batches of a `LightningDataModule` as Lightning's `Trainer` would. Lightning is no dependency."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch.distributed as dist

from repro_loader.history.values.fields import is_a
from repro_loader.settings.env import Env

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def package_of(value: Any) -> str | None:
    """Return the package whose `LightningDataModule` this is, if any."""
    return next((package for package in _PACKAGES if is_a(value, package, "LightningDataModule")), None)


def training_loaders(module: Any, package: str, env: Env) -> list[Any]:
    """Run the module's hooks under a real `Trainer`, and return its loaders with the samplers that Lightning adds."""
    os.environ.setdefault("PL_GLOBAL_SEED", str(env.seed))  # as `seed_everything` does; the added sampler reads it
    module.trainer = trainer = importlib.import_module(package).Trainer(
        accelerator="cpu",
        strategy="ddp" if env.world_size > 1 else "auto",
        devices=env.local_world_size,
        num_nodes=env.world_size // env.local_world_size,
        barebones=True,
    )
    if (env.local_rank if module.prepare_data_per_node else env.rank) == 0:
        module.prepare_data()
    if env.world_size > 1:
        dist.barrier()
    states = importlib.import_module(f"{package}.trainer.states")
    module.setup(states.TrainerFn.FITTING)
    loaders = importlib.import_module(f"{package}.utilities").CombinedLoader(module.train_dataloader()).flattened
    prepare = importlib.import_module(f"{package}.trainer.connectors.data_connector")._process_dataloader
    return [prepare(trainer, states.TrainerFn.FITTING, states.RunningStage.TRAINING, loader) for loader in loaders]
