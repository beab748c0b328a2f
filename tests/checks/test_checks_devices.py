"""Pinning, and who touches which device."""

import pytest
from simulator import Pipeline, checked, judged, run, trace

from repro_loader.history.events import Devices, DeviceUse, Failure, NoSuchDevice, PinnedBatch

NAMES = ("wrong-pin-device", "not-pinned", "cuda-in-worker")


def pinning(device=lambda at: at.rank, unpinned=(), simulated=True, pins=True, share=Pipeline.share, **use):
    def extra(at):
        used = DeviceUse("pins memory", device(at), "loader.py:4", **use)
        return [Devices(simulated, at.rank), used, PinnedBatch(list(unpinned), "Pair")]

    return Pipeline(share, loader=lambda at: {"pins": pins}, extra=extra)


@pytest.mark.parametrize("device", [lambda at: at.rank, lambda at: 1 - at.rank], ids=["own", "any one-to-one"])
def test_a_device_for_each_rank_passes(device):
    result = checked("devices", pinning(device), run(2, 1))
    assert result.passed(*NAMES)
    assert result.notes == "Devices: simulated."


@pytest.mark.parametrize(
    ("use", "witness"),
    [
        ({"thread": "pin"}, "rank 1, thread 'pin': device 0 instead of 1 (simulated devices)"),
        ({"simulated": False}, "rank 1, its main thread: device 0 instead of 1 (real devices)"),
    ],
)
def test_every_rank_pinning_on_device_0_fails(use, witness):
    result = checked("devices", pinning(lambda at: 0, **use), run(2))
    fact = result.only("wrong-pin-device", "Rank 1 pins memory with device 0 in use")
    assert (fact.witness, fact.site) == ([witness], "loader.py:4")


def test_one_rank_may_use_any_device():
    two_devices = trace([Devices(False), DeviceUse("pins memory", 2), DeviceUse("pins memory", 3)])
    assert judged("devices", two_devices).why_unchecked("wrong-pin-device") == "only one rank ran"


def test_a_single_gpu_pipeline_is_not_blamed_for_device_0():
    result = checked("devices", pinning(lambda at: 0, share=lambda at, values: values), run(), run(2))
    assert "single-GPU" in result.why_unchecked("wrong-pin-device")


def test_an_unpinned_tensor_is_named():
    fact = checked("devices", pinning(unpinned=["mask", ""]), run()).only("not-pinned", "a batch of type Pair")
    assert fact.witness == ["not pinned: mask, the batch"]
    assert "no loader has" in checked("devices", pinning(pins=False), run()).why_unchecked("not-pinned")


def test_a_worker_must_leave_the_device_alone():
    fact = checked("devices", pinning(lambda at: 0, worker=0), run(2, 1)).only("cuda-in-worker", "A worker pins memory")
    assert (fact.witness, fact.site) == (["rank 0 worker 0 pins memory"], "loader.py:4")


def test_what_was_not_used_is_not_checked():
    result = checked("devices", Pipeline(extra=lambda at: [Devices(True)]), run(2))
    reasons = ["the loader does not pin", "no loader has pin_memory=True", "no DataLoader started a worker"]
    assert (list(map(result.why_unchecked, NAMES)), result.notes) == (reasons, "")


def test_without_a_run_on_devices_nothing_is_checked():
    assert judged("devices", trace()).why_unchecked(*NAMES) == "no run with devices ended"
    failed = trace([Devices(True), Failure("build", "E")], run(give_devices=True))
    assert judged("devices", trace(), failed).why_unchecked(*NAMES) == "the pipeline did not run with devices: E"


def test_a_device_that_the_node_lacks_is_the_wrong_one():
    asked = trace([Devices(True, rank=2), NoSuchDevice(2, 2, "train.py:9", rank=2)], run(4, nodes=2))
    fact = judged("devices", trace(), asked, nodes=2).only("wrong-pin-device", "selects device 2, but its node has 2")
    assert (fact.site, "LOCAL_RANK" in fact.fix) == ("train.py:9", True)
