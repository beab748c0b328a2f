"""Small programs end the same way on simulated devices as on real ones. The real half needs a GPU."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from harness_parts import Rows, check_named, found, judge, sharded
from torch.utils.data import DataLoader, TensorDataset

from repro_loader import Scenario, check, record
from repro_loader.history.events import Devices

GPUS = torch.cuda.device_count()


def loading(place, **options):
    def program(env):
        rows = place(torch.arange(8).view(8, 1).to(env.device if env.device.type == "cuda" else "cuda"))
        return DataLoader(TensorDataset(rows), 4, num_workers=env.num_workers, **options)

    return program


def pinning(env):
    for batch in sharded(Rows(8), env, pin_memory=True):
        yield batch["x"].is_pinned(), (batch["x"].cuda(non_blocking=True) * 2).cpu()


def hiding_devices(in_time):
    def program(env):
        assert in_time or torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield torch.cuda.is_available()

    return program


# For each program, its workers and whether it runs to its end.
PROGRAMS = {
    "data on the device": (loading(lambda rows: rows), 0, True),
    "pinned there": (loading(lambda rows: rows, pin_memory=True), 0, False),
    "computed there and pinned": (loading(lambda rows: rows.float() / 2, pin_memory=True), 0, False),
    "brought back and pinned": (loading(lambda rows: (rows * 2).cpu(), pin_memory=True), 1, True),
    "moved back and pinned": (loading(lambda rows: rows.to("cpu"), pin_memory=True), 0, True),
    "pinned by torch's thread": (pinning, 1, True),
    "hidden in time": (hiding_devices(in_time=True), 0, True),
    "hidden too late": (hiding_devices(in_time=False), 0, True),
}


def ending(name, simulate):
    program, workers, _ = PROGRAMS[name]
    report = check(program, scenario=Scenario(workers=workers, epochs=1, simulate=simulate))
    trace = report.traces[0]
    assert [each.simulated for each in trace.of(Devices)] == [simulate]
    return trace.completed, found(report), [batch.digest for each in trace.passes for batch in each.batches]


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_simulated_devices(name):
    completes = PROGRAMS[name][2]
    assert ending(name, simulate=True)[:2] == (completes, {} if completes else {"crash": "error"})


@pytest.mark.cuda
@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("name", PROGRAMS)
def test_real_devices_agree(name):
    assert ending(name, simulate=False) == ending(name, simulate=True)


@pytest.mark.parametrize("simulate", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_a_worker_cannot_read_data_that_is_on_the_device(simulate):
    if not simulate and not GPUS:
        pytest.skip("needs a GPU")
    report = check(loading(lambda rows: rows.float()), scenario=Scenario(workers=1, epochs=1, simulate=simulate))
    assert {"cuda-in-worker" if simulate else "crash": "error"} == found(report)


def test_visible_devices_that_are_chosen_too_late_have_no_effect():
    def loop(env):
        torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = str(env.rank)
        yield from sharded(Rows(), env, pin_memory=True)

    assert found(judge(loop, "devices", workers=0)) == {"wrong-pin-device": "error"}


def test_a_factory_may_choose_them_though_the_harness_has_selected_one():
    def build(env):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(env.rank)
        assert torch.cuda.device_count() == 1
        return sharded(Rows(), env, pin_memory=True)

    report = check(build, scenario=Scenario(ranks=2, epochs=1, simulate=True))
    assert (found(report), check_named(report, "wrong-pin-device").status) == ({}, "passed")


# As with the real driver, every process that is forked after a query has lost CUDA.
LIBRARY = """
    import os, torch

    if {starts_the_driver}:
        os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_is_in_bad_fork", lambda: True))
    IMPORTED_BY = os.getpid()
"""
PIPELINE = """
    import os, torch, asks_about_cuda

    def build(env):
        assert not torch.cuda._is_in_bad_fork()
        return [asks_about_cuda.IMPORTED_BY != os.getpid()]
"""


@pytest.mark.parametrize(
    ("starts_the_driver", "is_preloaded"),
    [("os.environ.get('PYTORCH_NVML_BASED_CUDA_CHECK') != '1'", True), ("True", False)],
)
def test_a_library_that_asks_about_cuda_leaves_it_to_the_ranks(tmp_path, monkeypatch, starts_the_driver, is_preloaded):
    (libraries := tmp_path / "site-packages").mkdir()
    source = textwrap.dedent(LIBRARY).format(starts_the_driver=starts_the_driver)
    (libraries / "asks_about_cuda.py").write_text(f"{source}\nimport time\ntime.sleep(0.5)  # worth preloading\n")
    (tmp_path / "pipeline.py").write_text(textwrap.dedent(PIPELINE))
    monkeypatch.syspath_prepend(libraries)
    trace = record(f"{tmp_path}/pipeline.py:build", ranks=1, workers=0, epochs=1)
    assert [batch.shown[""] for batch in trace.passes[0].batches] == [str(is_preloaded)]


ATTACHING = """
    import torch, torch.distributed as dist, repro_loader
    from repro_loader.testing import SimulatedDevices

    def build(env):
        torch.manual_seed(1)
        return torch.utils.data.DataLoader(range(16), 4)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with SimulatedDevices(1):
        states = [torch.tensor([123])]
        torch.cuda.manual_seed_all = lambda seed: states.__setitem__(0, torch.tensor([seed]))
        torch.cuda.get_rng_state_all = lambda: states[:]
        torch.cuda.set_rng_state_all = lambda saved: states.__setitem__(slice(None), saved)
        print(repro_loader.attach(build, workers=0, profile="quick").ok, states[0].item())
"""


def test_attach_puts_the_generators_of_the_devices_back():
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(ATTACHING)], text=True)
    assert output.split() == ["True", "123"]
