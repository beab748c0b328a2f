import os
import threading
from dataclasses import dataclass

import pytest
import torch
from harness_parts import Rows, check_named, found, judge, sharded

from repro_loader import assert_pinned
from repro_loader.history.events import Devices, DeviceUse, PinnedBatch

GPUS = torch.cuda.device_count()


def pinned(env):
    return sharded(Rows(), env, pin_memory=True)


def test_torchs_own_pin_thread_runs_on_each_ranks_device():
    report = assert_pinned(pinned, profile="quick")
    uses = [use for trace in report.traces if trace.scenario.workers for use in trace.of(DeviceUse)]
    assert {(use.rank, use.device) for use in uses if "_pin_memory_loop" in use.thread} == {(0, 0), (1, 1)}
    assert any(note.startswith("Devices:") and ("simulated" in note) == (GPUS < 2) for note in report.notes)


def test_one_visible_device_per_rank_is_correct():
    def loop(env):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(env.rank)
        yield from pinned(env)

    report = judge(loop, "devices")
    assert (found(report), check_named(report, "wrong-pin-device").status) == ({}, "passed")


def training(env, device):
    torch.cuda.set_device(env.rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device), device_ids=[env.rank])
    optimizer, side = torch.optim.Adam(model.parameters()), torch.cuda.Stream()
    for batch in pinned(env):
        with torch.cuda.stream(side), torch.random.fork_rng():
            staged = torch.empty(batch["x"].shape, pin_memory=True).copy_(batch["x"]).to(device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        model(staged + torch.ones(1, device=device)).sum().backward()
        optimizer.step()
        yield staged


def test_ordinary_cuda_code_runs_on_simulated_devices():
    def right(env):
        yield from training(env, "cuda")

    def wrong(env):
        yield from training(env, "cuda:0")

    report = judge(right, "devices", ranks=2, workers=0)
    assert (found(report), check_named(report, "wrong-pin-device").status) == ({}, "passed")
    assert found(judge(wrong, "devices", ranks=2, workers=0)) == {"wrong-pin-device": "error"}


@pytest.mark.skipif(GPUS > 0, reason="needs a machine with no GPU")
def test_what_the_simulation_lacks_is_not_checked():
    def build(env):
        if torch.cuda.is_available():
            torch.cuda.CUDAGraph()
        return pinned(env)

    report = judge(build, "devices", workers=0)
    assert (found(report), check_named(report, "wrong-pin-device").status) == ({}, "not-checked")


@dataclass
class Opaque:
    x: torch.Tensor


def collate_opaque(samples):
    return Opaque(torch.stack([sample["x"] for sample in samples]))


def collate_and_pin(samples):
    return collate_opaque(samples).x.pin_memory()


def pins_in_a_thread(env):
    for batch in sharded(Rows(), env):
        (thread := threading.Thread(target=batch["x"].pin_memory)).start()
        thread.join()
        yield batch


@pytest.mark.cuda
@pytest.mark.skipif(not GPUS, reason="needs a CUDA device")
class TestOnRealCuda:
    def test_one_rank_uses_the_real_device(self):
        report = judge(pinned, "devices", ranks=1)
        assert (found(report), check_named(report, "not-pinned").status) == ({}, "passed")
        assert "Devices: real." in report.notes
        assert all(trace.of(PinnedBatch) and not trace.of(Devices)[0].simulated for trace in report.traces)

    def test_an_unpinned_tensor(self):
        report = judge(lambda env: sharded(Rows(), env, pin_memory=True, collate_fn=collate_opaque), "devices", ranks=1)
        assert found(report) == {"not-pinned": "error"}

    def test_cuda_in_a_worker(self):
        report = judge(lambda env: sharded(Rows(), env, collate_fn=collate_and_pin), "devices", ranks=1)
        assert found(report) == {"cuda-in-worker": "error"}

    def test_more_ranks_than_gpus_are_simulated(self):
        report = judge(pins_in_a_thread, "devices", ranks=GPUS + 1, workers=0)
        assert found(report) == {"wrong-pin-device": "error"}
        assert "simulated" in report.findings[0].witness[0]

    def test_batches_on_the_device_are_digested(self):
        def loop(env):
            yield from training(env, "cuda")

        report = judge(loop, "determinism", "devices", ranks=1)
        assert (found(report), check_named(report, "nondeterministic").status) == ({}, "passed")
