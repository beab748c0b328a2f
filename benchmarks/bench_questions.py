"""How long `show` takes for a far step of many ranks, and whether it agrees with the logs of real frameworks."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ._measure import against

RANKS, STEP, BATCH, SAMPLES, MOST_SECONDS = 1024, 100_000, 4, 10**7, 30
TARGET = f"""
from torch.utils.data import DataLoader, DistributedSampler

def build():
    data = range({SAMPLES})
    return DataLoader(data, {BATCH}, sampler=DistributedSampler(data))
"""
# An epoch has seven batches on each of two ranks, so its last step takes fewer than the three of the others.
HEAD = """
import os, sys, torch

DATA = [{"id": index, "x": torch.ones(2) * index} for index in range(56)]

def log(step, ids):
    with open(f"log-{os.environ.get('RANK', 0)}", "a") as file:
        file.writelines(f"{step} {index}\\n" for index in ids.tolist())
"""
SCRIPTS = {
    "Trainer": """
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, id, x):
        log(trainer.state.global_step + 1, id)
        return {"loss": super().forward(x).mean()}

arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=3, num_train_epochs=3, use_cpu=True,
    report_to=[], save_strategy="no", ddp_backend="gloo" if "RANK" in os.environ else None,
)
trainer = Trainer(Model(2, 1), arguments, train_dataset=DATA)
trainer.train()
""",
    "Lightning": """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        log(self.global_step + 1, batch["id"])
        return self.layer(batch["x"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)

lightning.seed_everything(3)
lightning.Trainer(
    accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)), max_epochs=3, accumulate_grad_batches=3,
    logger=False, enable_checkpointing=False,
).fit(Model(), torch.utils.data.DataLoader(DATA, 4, shuffle=True))
""",
}


def shown(folder: Path, *words: str) -> list[tuple[int, int]]:
    command = [sys.executable, "-m", "repro_loader", "show", "--json=shown.json", *words]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return [(each["rank"], each["index"]) for each in json.loads((folder / "shown.json").read_text())["samples"]]


def far_step(folder: Path) -> None:
    (folder / "data.py").write_text(TARGET)
    began = time.perf_counter()
    samples = shown(folder, f"--ranks={RANKS}", f"--step={STEP}", "data.py:build")
    seconds = time.perf_counter() - began
    sampler = DistributedSampler(range(SAMPLES), RANKS, RANKS - 1)
    loader = DataLoader(range(SAMPLES), BATCH, sampler=sampler)
    epoch, batch = divmod(STEP - 1, len(loader))
    sampler.set_epoch(epoch)
    is_right = [index for rank, index in samples if rank == RANKS - 1] == torch.cat(list(loader)[batch:][:1]).tolist()
    print(f"step {STEP:,} of {RANKS:,} ranks: {seconds:.0f} s ({against(seconds, MOST_SECONDS)}); right: {is_right}")


def against_the_log(name: str, folder: Path) -> None:
    (folder / "train.py").write_text(HEAD + SCRIPTS[name])
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", "train.py"], cwd=folder, check=True, capture_output=True)
    lines = [(rank, line) for rank in range(2) for line in (folder / f"log-{rank}").read_text().splitlines()]
    for step in (3, 8):
        logged = [(rank, int(line.split()[1])) for rank, line in lines if int(line.split()[0]) == step]
        agrees = shown(folder, "--ranks=2", f"--step={step}", "train.py") == logged
        print(f"{name}, step {step}, {len(logged)} samples: {'as' if agrees else 'NOT as'} in its log")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        far_step(Path(folder))
    for name in SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            against_the_log(name, Path(folder))


if __name__ == "__main__":
    main()
