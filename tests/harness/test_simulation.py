"""What training code commonly asks of CUDA works on simulated devices, and torch's functions stay what they are."""

import io

import pytest
import torch
import torch.distributed as dist
from harness_parts import Rows, check_named, found, sharded

from repro_loader import check
from repro_loader.testing import SimulatedDevices
from repro_loader.testing._runs import run_on_ranks


def saved():
    torch.save({"weight": torch.ones(2)}, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def under_a_default_device():
    with torch.device("cuda"):
        return torch.ones(2)


MAKING_ONES = {
    "cuda": lambda: torch.ones(2).cuda(1, non_blocking=True),
    "number": lambda: torch.ones(2).to(0),
    "keyword": lambda: torch.ones(2).to(device="cuda:1", dtype=torch.float32),
    "factory": lambda: torch.linspace(1, 1, 2, device=torch.device(1)),
    "method": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "type": lambda: torch.cuda.FloatTensor([1, 1]),
    "generator": lambda: torch.randint(1, 2, (2,), generator=torch.Generator("cuda"), device="cuda"),
    "load": lambda: torch.load(saved(), map_location="cuda:1")["weight"],
    "default": under_a_default_device,
    "module": lambda: torch.nn.DataParallel(torch.nn.ReLU().to(1))(torch.ones(2)),
}


@pytest.mark.parametrize("make", MAKING_ONES.values(), ids=MAKING_ONES)
def test_every_way_to_name_a_device(make):
    with SimulatedDevices():
        assert make().tolist() == [1, 1]


def test_queries_have_answers():
    with SimulatedDevices():
        free, total = torch.cuda.mem_get_info()
        assert free == total == torch.cuda.get_device_properties(1).total_memory
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
        assert len(torch.cuda.get_rng_state_all()) == 2
        assert torch.zeros(1, device="cuda", requires_grad=True).is_leaf


def pad(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, torch.zeros(2)])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchs_functions_are_not_replaced():
    before = (torch.zeros, torch.Tensor.to, torch.Tensor.pin_memory)
    with SimulatedDevices():
        assert (torch.zeros, torch.Tensor.to, torch.Tensor.pin_memory) == before
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
            assert torch.jit.script(pad)(torch.ones(1)).tolist() == [1, 0, 0]
        with torch.device("meta"):
            assert torch.nn.Linear(2, 2).weight.is_meta


def test_a_mixed_precision_step_on_two_ranks():
    def step(env):
        with SimulatedDevices():
            layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).to(env.rank)
            layers = torch.compile(torch.nn.SyncBatchNorm.convert_sync_batchnorm(layers), mode="max-autotune")
            model = torch.nn.parallel.DistributedDataParallel(layers, [env.rank], env.rank)
            optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cuda")
            with torch.autocast("cuda", torch.bfloat16):
                scaler.scale(model(torch.rand(4, 1).cuda()).sum()).backward()
            scaler.step(optimizer)
            dist.all_reduce(mean := torch.tensor(2.0 * env.rank), dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
            return mean.item(), layers._orig_mod[1].bias.item() < 0

    assert run_on_ranks(step, ranks=2) == [(1, True)] * 2


def needing_cuda(env, then=lambda env: None):
    torch.ones(1, device="cuda")
    then(env)
    return sharded(Rows(), env, pin_memory=True)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
class TestAFactoryThatNeedsCuda:
    def test_is_checked_whole(self):
        report = check(needing_cuda, profile="quick", workers=0)
        assert found(report) == {}
        assert {check_named(report, name).status for name in ("shard-overlap", "wrong-pin-device")} == {"passed"}
        assert not any("needs CUDA" in note for note in report.notes)

    def test_is_told_which_call_is_not_covered(self):
        def capture(env):
            torch.cuda.CUDAGraph()

        report = check(lambda env: needing_cuda(env, capture), profile="quick", workers=0)
        assert (found(report), check_named(report, "shard-overlap").status) == ({}, "not-checked")
        line = capture.__code__.co_firstlineno + 1
        assert any(f"may not cover `torch.cuda.CUDAGraph()` at {__file__}:{line}" in note for note in report.notes)

    def test_keeps_its_own_crash(self):
        report = check(lambda env: needing_cuda(env, lambda env: [0][env.rank]), profile="quick", workers=0)
        assert found(report) == {"crash": "error"}
