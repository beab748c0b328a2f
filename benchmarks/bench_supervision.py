"""What watching the training step adds to the `standard` check of a script, against a copy without that probe."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import repro_loader

from ._measure import timed

ROUNDS = 2
MOST_EXTRA = 0.1
SCRIPT = """
import torch, transformers
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randint(4000, (256, 64))
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, **sizes))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for ids in loader:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def copy_package(folder: Path, *, has_probe: bool) -> Path:
    shutil.copytree(Path(repro_loader.__file__).parent, folder / "repro_loader")
    if not has_probe:
        install = folder / "repro_loader" / "recording" / "install.py"
        install.write_text(install.read_text().replace("    LessonProbe,\n", ""))
    return folder


def check(package: Path, project: Path) -> tuple[float, float]:
    """Return the seconds of the whole check, and of the runs that have the probe."""
    command = [sys.executable, "-m", "repro_loader", "run", "--json=out.json", "train.py"]
    variables = {**os.environ, "PYTHONPATH": str(package)}
    seconds = timed(lambda: subprocess.run(command, cwd=project, env=variables, check=True, capture_output=True))
    report = json.loads((project / "out.json").read_text())
    return seconds, sum(each["seconds"] for each in report["runs"] if "scout" in each)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        sides = [copy_package(Path(name, str(has_probe)), has_probe=has_probe) for has_probe in (False, True)]
        (project := Path(name, "project")).mkdir()
        (project / "train.py").write_text(SCRIPT)
        rounds = [[check(side, project) for side in sides] for _ in range(ROUNDS)]
    whole = statistics.median(ours[0] / plain[0] - 1 for plain, ours in rounds)
    scouts = statistics.median((ours[1] - plain[1]) / plain[0] for plain, ours in rounds)
    print(f"without the probe: {statistics.median(plain[0] for plain, _ in rounds):.1f} s")
    print(f"the whole check takes {whole:+.1%}; the runs that have the probe add {scouts:+.1%} of it")
    print(f"the target is at most {MOST_EXTRA:.0%}")


if __name__ == "__main__":
    main()
