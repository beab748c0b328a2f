"""One run of a cell in one rank, in each loop as the manual shows it.

No loop calls ``set_epoch`` unless it is to be resumed, so the other events try what a piece does by itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Subset

from repro_loader import reference as ref

from . import cells
from .cells import BATCH, EPOCHS, SAVED_EPOCH, SAVED_STEPS, SIZE, Cell, Setting

# The epoch, and the batch's ids and draws.
Step = tuple[int, list[int], list[int]]


class Saved(Exception):
    """The run has written its checkpoint, and ends as a killed job would."""


@dataclass
class Run:
    cell: Cell
    folder: Path
    is_resumed: bool
    steps: list[Step] = field(default_factory=list)

    def build(self, **setting: Any) -> Any:
        return cells.PIECES[self.cell.piece](Setting(cells.WORKERS[self.cell.workers], self.folder, **setting))

    def prefetched(self, loader: Any) -> Any:
        return ref.Prefetcher(loader, "cpu") if self.cell.piece == "Prefetcher" else loader

    def evaluation_loader(self, loader: Any) -> Any:
        """Return a loader that reads the very pieces that training does."""
        if isinstance(loader, ref.RunOnceLoader):
            return self.build()
        is_stream = isinstance(loader.dataset, IterableDataset)
        return DataLoader(loader.dataset if is_stream else Subset(loader.dataset, range(2 * BATCH)), BATCH)

    def train_on(self, epoch: int, batch: Any) -> None:
        self.steps.append((epoch, batch["id"].tolist(), batch["noise"].tolist()))

    @property
    def steps_per_epoch(self) -> int:
        return SIZE // BATCH // dist.get_world_size()

    @property
    def start(self) -> tuple[int, int]:
        """Return the first epoch, and how many of its batches have been trained on."""
        if not self.is_resumed:
            return 0, 0
        if self.cell.event == cells.EPOCH_END:
            return SAVED_EPOCH + 1, 0
        return SAVED_EPOCH, SAVED_STEPS * self.cell.ranks[0] // self.cell.ranks[1]

    @property
    def is_time_to_save(self) -> bool:
        steps = self.steps_per_epoch if self.cell.event == cells.EPOCH_END else SAVED_STEPS
        due = SAVED_EPOCH * self.steps_per_epoch + steps
        return self.cell.resumes and not self.is_resumed and len(self.steps) == due

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"


def _by_hand(
    run: Run,
    batches_of: Callable[[int, int], Iterable[Any]],
    evaluation: Any,
    state: Callable[[], Any] = dict,
) -> None:
    first_epoch, done = run.start
    for epoch in range(first_epoch, EPOCHS):
        # Beside a loader of twice its length, the pipeline is started twice in each epoch.
        rounds = 2 if run.cell.event == cells.SEVERAL else 1
        batches = itertools.chain.from_iterable(map(batches_of, [epoch] * rounds, [done] * rounds))
        for step, batch in enumerate(batches, 1):
            run.train_on(epoch, batch)
            if run.cell.event == cells.EVALUATION and step == 1:
                list(evaluation)
            if run.cell.event == cells.BREAK and step == cells.STEPS_TO_A_BREAK:
                break
            if run.is_time_to_save and run.cell.event != cells.EPOCH_END:
                _save(run, state())
        if run.is_time_to_save:
            _save(run, state())
        done = 0


def _save(run: Run, state: Any) -> None:
    if dist.get_rank() == 0:
        torch.save(state, run.checkpoint)
    raise Saved


def _set_epoch(run: Run, loader: Any, epoch: int) -> None:
    if not run.cell.resumes:
        return
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    elif run.cell.piece == "SeededDataset":
        loader.dataset.dataset.set_epoch(epoch)
    else:
        (loader.dataset if run.cell.piece == "streams" else loader.sampler).set_epoch(epoch)


def _with_the_samplers_state(run: Run, loader: Any, batches: Any, evaluation: Any) -> None:
    has_state = run.cell.piece not in cells.WITHOUT_A_SAMPLER
    if has_state and run.is_resumed:
        loader.sampler.load_state_dict(torch.load(run.checkpoint))

    def batches_of(epoch: int, done: int) -> Iterator[Any]:
        _set_epoch(run, loader, epoch)
        return itertools.islice(batches, 0 if has_state else done, None)

    def state() -> Any:
        consumed = sum(len(ids) for epoch, ids, _ in run.steps if epoch == SAVED_EPOCH)
        return loader.sampler.state_dict(consumed=consumed) if has_state else {}

    _by_hand(run, batches_of, evaluation, state)


def plain_loop(run: Run) -> None:
    loader = run.build()
    _with_the_samplers_state(run, loader, run.prefetched(loader), run.evaluation_loader(loader))


def torchdata_loop(run: Run) -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = run.build(loader_type=StatefulDataLoader)
    batches = run.prefetched(loader)
    if run.is_resumed:
        batches.load_state_dict(torch.load(run.checkpoint))

    def batches_of(epoch: int, done: int) -> Any:
        _set_epoch(run, loader, epoch)
        return batches

    _by_hand(run, batches_of, run.evaluation_loader(loader), batches.state_dict)


def _on_the_ranks() -> dict[str, Any]:
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    several = {"strategy": "ddp", "devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}
    return {"accelerator": "cpu", **(several if dist.get_world_size() > 1 else {})}


def fabric_loop(run: Run) -> None:
    import lightning

    fabric = lightning.Fabric(**_on_the_ranks())
    fabric.launch()
    loader = run.build(adds_a_sampler=True)
    batches, evaluation = fabric.setup_dataloaders(loader, run.evaluation_loader(loader))
    _with_the_samplers_state(run, loader, run.prefetched(batches), evaluation)


def accelerate_loop(run: Run) -> None:
    import accelerate

    accelerator, loader = accelerate.Accelerator(cpu=True), run.build(num_replicas=1)
    prepared, evaluation = accelerator.prepare(loader, run.evaluation_loader(loader))

    def batches_of(epoch: int, done: int) -> Any:
        _set_epoch(run, prepared, epoch)
        return run.prefetched(accelerator.skip_first_batches(prepared, done) if done else prepared)

    _by_hand(run, batches_of, evaluation)


def lightning_loop(run: Run) -> None:
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    event = run.cell.event
    loader = run.build(loader_type=StatefulDataLoader if run.cell.resumes else DataLoader, adds_a_sampler=True)

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch: Any) -> torch.Tensor:
            run.train_on(self.current_epoch, batch["short"] if event == cells.SEVERAL else batch)
            return self.weight * 0

        def on_train_batch_end(self, *arguments: Any) -> None:
            if event != cells.EPOCH_END:
                self.on_train_epoch_end()

        def on_train_epoch_end(self) -> None:
            if run.is_time_to_save:
                self.trainer.save_checkpoint(run.checkpoint)
                raise Saved

        def validation_step(self, batch: Any) -> None:
            pass

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.1)

    options: dict[str, Any] = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options |= _on_the_ranks()
    batches, evaluation = run.prefetched(loader), None
    if event == cells.BREAK:
        options["limit_train_batches"] = cells.STEPS_TO_A_BREAK
    elif event == cells.EVALUATION:
        options["val_check_interval"], evaluation = 3, run.evaluation_loader(loader)
    elif event == cells.SEVERAL:
        batches = {"short": batches, "long": DataLoader(range(2 * SIZE), BATCH)}
        options["limit_train_batches"] = 2 * run.steps_per_epoch
    trainer = lightning.Trainer(max_epochs=EPOCHS, default_root_dir=run.folder, **options)
    trainer.fit(Model(), batches, evaluation, ckpt_path=run.checkpoint if run.is_resumed else None)


def trainer_loop(run: Run) -> None:
    import transformers

    event, epochs = run.cell.event, itertools.count(run.start[0])

    class Model(torch.nn.Linear):
        epoch = 0

        def forward(self, id: torch.Tensor, noise: torch.Tensor) -> Any:
            if self.training:
                run.train_on(self.epoch, {"id": id, "noise": noise})
            return {"loss": (self.weight + self.bias).sum() * 0}

    class Events(transformers.TrainerCallback):
        def on_epoch_begin(self, *arguments: Any, **others: Any) -> None:
            model.epoch = next(epochs)

        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            control.should_save = run.is_time_to_save
            control.should_evaluate = event == cells.EVALUATION and state.global_step % 3 == 0
            control.should_epoch_stop = event == cells.BREAK and state.global_step % cells.STEPS_TO_A_BREAK == 0

        def on_save(self, *arguments: Any, **others: Any) -> None:
            dist.barrier()
            raise Saved

    model, loader = Model(1, 1), run.build(num_replicas=1)
    arguments = transformers.TrainingArguments(
        str(run.checkpoint),
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        dataloader_num_workers=loader.num_workers,
        dataloader_persistent_workers=loader.persistent_workers,
        dataloader_pin_memory=False,
        use_cpu=True,
        ddp_backend="gloo" if dist.get_world_size() > 1 else None,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    datasets = {"train_dataset": loader.dataset, "eval_dataset": run.evaluation_loader(loader).dataset}
    trainer = transformers.Trainer(model, arguments, callbacks=[Events()], **datasets)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=run.is_resumed or None)


# Each loop, with the modules that it needs or would import anew in every rank.
LOOPS: dict[str, tuple[Callable[[Run], None], tuple[str, ...]]] = {
    "plain loop": (plain_loop, ()),
    "torchdata": (torchdata_loop, ("torchdata.stateful_dataloader",)),
    "Lightning": (lightning_loop, ("lightning", "torchdata.stateful_dataloader")),
    "Fabric": (fabric_loop, ("lightning",)),
    "accelerate": (accelerate_loop, ("accelerate", "torch._dynamo", "datasets")),
    "Trainer": (trainer_loop, ("transformers.trainer",)),
}
