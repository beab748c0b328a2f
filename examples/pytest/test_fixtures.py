"""One example for each fixture."""

import pytest
import torch
from pipelines import build
from torch.utils.data import DataLoader

from repro_loader import section
from repro_loader.testing import DeviceUse, NumberedDataset


def test_loader(repro):
    repro.check(build)


@pytest.mark.repro_loader(ranks=[1, 2], workers=[0, 3], start="fork")
def test_every_sample_comes_once(repro, repro_scenario):
    trace = repro.record(build, repro_scenario, epochs=1)
    assert sorted(delivery.sample.position for delivery in trace.samples) == list(range(24))


def test_all_reduce(repro):
    def total(env):
        value = torch.tensor(env.rank + 1)
        torch.distributed.all_reduce(value)
        return value.item()

    assert repro.run(total, ranks=3) == [6, 6, 6]


def test_reads_take_turns(repro, repro_lock, repro_delay):
    class Guarded(NumberedDataset):
        def __getitem__(self, index):
            with repro_lock, section("read"):
                repro_delay(index)
                return super().__getitem__(index)

    visits = repro.record(Guarded(16), ranks=2, workers=2, epochs=1).sections
    assert {(visit.rank, visit.worker) for visit in visits} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert all(visit.locks for visit in visits)
    assert not any(one.overlaps(other) for one in visits for other in visits if one is not other)


def test_each_rank_pins_on_its_device(repro):
    trace = repro.record(build, ranks=2, workers=1, devices=True)
    assert {(use.rank, use.device) for use in trace.of(DeviceUse)} == {(0, 0), (1, 1)}


def test_pin_thread_follows_the_current_device(repro_devices):
    torch.cuda.set_device(1)
    batch = next(iter(DataLoader(NumberedDataset(), num_workers=1, pin_memory=True)))
    assert batch["x"].is_pinned()
    assert set(repro_devices.pins) == {1}


def test_output_is_unchanged(repro):
    repro.snapshot(NumberedDataset(8))
