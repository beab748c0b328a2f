import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "reference"
EVENS_AND_ODDS = "{0: [0, 2, 4, 6, 8], 1: [1, 3, 5, 7, 9]}"
ENDINGS = {
    "fixed_workers": ["DataLoader is changed by a peek: True", "FixedWorkerLoader is changed by a peek: False"],
    "prefetcher": ["8 batches an epoch, slope 3.00"],
    "run_once": [EVENS_AND_ODDS, EVENS_AND_ODDS, EVENS_AND_ODDS, "{0: [0, 1, 2, 3, 4], 1: [5, 6, 7, 8, 9]}"],
    "samplers": ["unbroken one: True", "came once: True", "(2, 6); samples per rank: 10"],
    "seeded_samples": ["two workers: True; new draws in epoch 1: True"] * 2 + ["differently: True"],
    "sharded_records": [
        "pad: [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]",
        "drop: [[0, 3, 6], [1, 4, 7], [2, 5, 8]]",
        "exact: [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]",
    ],
    "shared_lock": [" s"] * 12 + ["12 intervals, 0 overlapping"],
    "slot_generators": ["16 different batches; same with one worker: True"],
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name):
    arguments = ["fork"] * (name == "shared_lock")  # sixteen spawned processes would each import torch
    result = subprocess.run([sys.executable, EXAMPLES / f"{name}.py", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, ending in zip(result.stdout.splitlines(), ENDINGS[name], strict=True):
        assert line.endswith(ending)
