"""Three epochs of training in each framework, with that framework's own checkpoints.

A run returns what its training step received, as `[(epoch, ids, noises), ...]`. An unbroken run saves a checkpoint at
each of `STOPS`; a run that is given one of them resumes from it in objects of its own.
"""

import itertools
import logging
import os
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from reference_helpers import PATIENCE, in_process_group
from reference_pipelines import BATCH, SIZE
from torch.utils.data import ConcatDataset, DataLoader, Subset

from repro_loader import reference as ref

EPOCHS = 3
MID_EPOCH, BETWEEN_EPOCHS = STOPS = ("mid-epoch", "between epochs")
# Both checkpoints are from the second epoch, since epoch 0 is what a piece gives when it is told nothing.
SAVED_EPOCH, SAVED_BATCHES = 1, 3


def steps_per_epoch(ranks=None):
    return SIZE // BATCH // (ranks or dist.get_world_size())


def steps_before(stop, ranks=None):
    return SAVED_EPOCH * steps_per_epoch(ranks) + (SAVED_BATCHES if stop == MID_EPOCH else steps_per_epoch(ranks))


def start_of(stop):
    """Return the epoch in which a run starts, and how many of its batches were trained on before."""
    return (0, 0) if stop is None else divmod(steps_before(stop), steps_per_epoch())


def row(epoch, batch):
    return epoch, batch["id"].tolist(), batch["noise"].tolist()


def prefetch_if_asked(pipeline, loader):
    return ref.Prefetcher(loader, "cpu") if pipeline.prefetched else loader


def with_stateful_loader(setting):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return replace(setting, loader_type=StatefulDataLoader)


def set_epoch_by_hand(part, epoch):
    """Call `set_epoch` on everything in reach, as the most careful loop would."""
    if hasattr(part, "set_epoch"):
        part.set_epoch(epoch)
    elif isinstance(part, ConcatDataset):
        for member in part.datasets:
            set_epoch_by_hand(member, epoch)
    elif isinstance(part, Subset):
        set_epoch_by_hand(part.dataset, epoch)
    elif isinstance(part, DataLoader):
        set_epoch_by_hand(part.batch_sampler.sampler, epoch)
        set_epoch_by_hand(part.dataset, epoch)


def own_checkpoint(setting, stop):
    return setting.folder / f"{stop} {dist.get_rank()}"


def plain_loop(pipeline, setting, stop):
    loader, seen = prefetch_if_asked(pipeline, pipeline.build(setting)), []
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    has_state = hasattr(sampler, "state_dict")
    first_epoch, to_skip = start_of(stop)
    if stop and has_state:
        sampler.load_state_dict(torch.load(own_checkpoint(setting, stop)))
        to_skip = 0
    for epoch in range(first_epoch, EPOCHS):
        set_epoch_by_hand(loader, epoch)
        for number, batch in enumerate(itertools.islice(loader, to_skip, None), 1):
            seen.append(row(epoch, batch))
            for due in STOPS if stop is None and has_state else ():
                if len(seen) == steps_before(due):
                    torch.save(sampler.state_dict(consumed=number * BATCH), own_checkpoint(setting, due))
        to_skip = 0
    return seen


def stateful_loop(pipeline, setting, stop):
    loader, seen = prefetch_if_asked(pipeline, pipeline.build(with_stateful_loader(setting))), []
    if stop:
        loader.load_state_dict(torch.load(own_checkpoint(setting, stop)))
    for epoch in range(start_of(stop)[0], EPOCHS):
        set_epoch_by_hand(loader, epoch)
        for batch in loader:
            seen.append(row(epoch, batch))
            if stop is None and len(seen) == steps_before(MID_EPOCH):
                torch.save(loader.state_dict(), own_checkpoint(setting, MID_EPOCH))
        if stop is None and epoch == SAVED_EPOCH:
            torch.save(loader.state_dict(), own_checkpoint(setting, BETWEEN_EPOCHS))
    return seen


def fit_with_lightning(build, folder, stop=None, *, save_on_last_step=False, **options):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            return build()

        def training_step(self, batch, index):
            seen.append(row(self.current_epoch, batch))
            return self.weight * 0

        def on_train_batch_end(self, *arguments):
            for due in STOPS if save_on_last_step else [MID_EPOCH]:
                if stop is None and self.global_step == steps_before(due):
                    self.trainer.save_checkpoint(folder / due)

        def on_train_epoch_end(self):
            if stop is None and self.current_epoch == SAVED_EPOCH and not save_on_last_step:
                self.trainer.save_checkpoint(folder / BETWEEN_EPOCHS)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if dist.get_world_size() > 1:
        options |= {"strategy": "ddp", "devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", default_root_dir=folder, **quiet, **options)
    trainer.fit(Model(), ckpt_path=stop and folder / stop)
    return seen


def lightning_trainer(pipeline, setting, stop):
    # Lightning looks only at loader.sampler to decide whether the data is split, and a batch sampler hides it.
    adds_a_sampler = pipeline.build.__name__ != "batch_sampler"
    return fit_with_lightning(
        lambda: prefetch_if_asked(pipeline, pipeline.build(setting)),
        setting.folder,
        stop,
        use_distributed_sampler=adds_a_sampler,
    )


def lightning_with_state(pipeline, setting, stop):
    return lightning_trainer(pipeline, with_stateful_loader(setting), stop)


def accelerate_loop(pipeline, setting, stop, *, stateful=False):
    import accelerate

    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator, seen = accelerate.Accelerator(cpu=True, dataloader_config=configuration), []
    prepared = accelerator.prepare(pipeline.build(replace(setting, split_by_framework=True)))
    prefetcher = prefetch_if_asked(pipeline, prepared)
    if stateful and pipeline.prefetched:
        accelerator.register_for_checkpointing(prefetcher)
    first_epoch, to_skip = start_of(stop)
    if stop:
        # Every rank writes the loader's file. In one folder they would race, so the first rank's is the one read.
        accelerator.load_state(setting.folder / f"{stop} 0")
    for epoch in range(first_epoch, EPOCHS):
        loader = prepared
        # accelerate counts epochs by itself, but only for a DataLoader, and does not save the count.
        if stop or isinstance(prepared, ref.RunOnceLoader):
            prepared.set_epoch(epoch)
        if to_skip and not stateful:
            is_prepared = isinstance(prepared, DataLoader)
            loader = accelerator.skip_first_batches(loader, to_skip) if is_prepared else list(loader)[to_skip:]
        for batch in prefetcher if loader is prepared else prefetch_if_asked(pipeline, loader):
            seen.append(row(epoch, batch))
            if stop is None and len(seen) == steps_before(MID_EPOCH):
                accelerator.save_state(own_checkpoint(setting, MID_EPOCH))
        if stop is None and epoch == SAVED_EPOCH:
            accelerator.save_state(own_checkpoint(setting, BETWEEN_EPOCHS))
        to_skip = 0
    return seen


def accelerate_with_state(pipeline, setting, stop):
    return accelerate_loop(pipeline, with_stateful_loader(setting), stop, stateful=True)


def hugging_face_trainer(pipeline, setting, stop):
    import transformers

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, id, noise):
            seen.append(row(trainer.state.global_step // steps_per_epoch(), {"id": id, "noise": noise}))
            return {"loss": (self.weight + self.bias).sum() * 0}

    class SavesAtStops(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_save = stop is None and state.global_step in map(steps_before, STOPS)

    dataset = pipeline.build(replace(setting, split_by_framework=True)).dataset
    arguments = transformers.TrainingArguments(
        setting.folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        dataloader_num_workers=setting.workers,
        dataloader_persistent_workers=setting.workers > 0,
        dataloader_pin_memory=False,
        use_cpu=True,
        ddp_backend="gloo" if dist.get_world_size() > 1 else None,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset, callbacks=[SavesAtStops()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=stop and str(setting.folder / f"checkpoint-{steps_before(stop)}"))
    # The trainer is in a cycle, and the garbage collector takes seconds to stop a worker.
    trainer.callback_handler.train_dataloader = None
    trainer.accelerator.free_memory()
    return seen


@contextmanager
def our_warnings():
    """Collect the messages of the warnings that come from the reference package."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if Path(ref.__file__).parent in Path(each.filename).parents]


def _as_under_torchrun(function, rank):
    ranks = dist.get_world_size()
    os.environ.update(ACCELERATE_USE_CPU="true", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    if ranks > 1:
        # The group exists already, so nothing listens on this port.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    logging.disable(logging.WARNING)
    # Equally seeded ranks are the hard case for augmentation.
    torch.manual_seed(0)
    return function()


def on_ranks(function, ranks, folder):
    """Return `function()` from each rank. They are forked, so a framework that is imported here costs them nothing."""
    return in_process_group(partial(_as_under_torchrun, function), ranks, folder, patience=4 * PATIENCE)
