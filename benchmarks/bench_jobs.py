"""The time and the memory that `quick` takes on scripts of 7 and 70 billion parameters. It needs transformers."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ._measure import against, summed_pss

MOST_SECONDS, MOST_MB, CAP_MB = 90, 4096, 8192
SIZES = {
    "7B": {},
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}
SCRIPT = """
import os, torch, transformers
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{size}))
for part in (*model.model.layers, model):
    fully_shard(part)
model.to_empty(device="cuda").initialize_weights()
optimizer = torch.optim.AdamW(model.parameters())
text = torch.randint(32000, (64, 2048), generator=torch.Generator().manual_seed(0))
loader = DataLoader(text, 4, sampler=DistributedSampler(text))
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for rows in loader:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=rows.cuda(), labels=rows.cuda()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())
    torch.save(model.state_dict(), "last.pt")
"""


def measure(folder: str) -> tuple[float, float]:
    """Return the seconds, and the peak of the memory of all its processes in MB."""
    command = [sys.executable, "-m", "repro_loader", "run", "--profile=quick", "--require=coverage", "train.py"]
    began, peak, check = time.perf_counter(), 0.0, psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while check.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, summed_pss())
        if peak > CAP_MB:
            check.terminate()
        time.sleep(0.5)
    if check.returncode:
        raise SystemExit(f"the check ended with status {check.returncode}, at {peak:.0f} MB")
    return time.perf_counter() - began, peak


def main() -> None:
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(SCRIPT.format(size=size))
            seconds, peak = measure(folder)
        print(f"{name:5}{seconds:.0f} s ({against(seconds, MOST_SECONDS)}), {peak:.0f} MB ({against(peak, MOST_MB)})")


if __name__ == "__main__":
    main()
