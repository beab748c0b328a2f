import os

import pytest
import torch
from torch.utils.data import DataLoader

from repro_loader import UsageError

CHANGED = os.environ.get("CHANGED")


def rows(count, changed=None):
    samples = [{"id": index, "x": torch.tensor([0.5, index])} for index in range(count)]
    if CHANGED and changed is not None:
        samples[changed]["x"] += 1
    return DataLoader(samples, batch_size=2)


def test_early(repro):
    repro.snapshot(rows(8, changed=5))


def test_late(repro):
    repro.snapshot(rows(200, changed=150))


def test_shorter(repro):
    repro.snapshot(rows(6 if CHANGED else 8))


def test_shuffled(repro):
    def build(env):
        from rich.cells import cell_len

        return DataLoader(range(cell_len("a library's work")), shuffle=True)

    repro.snapshot(build, name="a/b: é")
    with pytest.raises(UsageError, match="give each one a name"):
        repro.snapshot(rows(2), name="a/b: é")


def test_refusals(repro):
    with pytest.raises(AssertionError, match="two runs with one seed differ"):
        repro.snapshot(lambda: [os.urandom(8)])
    with pytest.raises(UsageError, match="yields no batches"):
        repro.snapshot(lambda: DataLoader([]), name="empty")
