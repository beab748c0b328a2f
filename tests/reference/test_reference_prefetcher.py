import collections
import dataclasses
import itertools
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import PATIENCE, TellsEpoch, own_threads, samples
from torch.utils.data import DataLoader

from repro_loader.reference import DistributedSampler, FixedWorkerLoader, Prefetcher

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class PinsItself:
    def pin_memory(self):
        return "pinned by its own method"


def on_cpu(loader, **options):
    # Naming the device avoids a query that would spoil later forks on a machine with a GPU.
    return Prefetcher(loader, "cpu", **options)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(items=st.lists(st.none() | st.integers() | st.builds(ValueError)), depth=st.integers(1, 5))
def test_batches_pass_through_unchanged(items, depth):
    prefetcher = on_cpu(items, depth=depth)
    assert list(prefetcher) == list(prefetcher) == items
    assert len(prefetcher) == len(items)
    assert not own_threads()


def test_it_runs_ahead_by_depth_and_stops_when_dropped():
    loaded, far_enough = [], threading.Event()

    def source():
        for number in itertools.count():
            loaded.append(number)
            if number == 3:
                far_enough.set()
            yield number

    batches = iter(on_cpu(source(), depth=3))
    assert next(batches) == 0
    assert far_enough.wait(PATIENCE)
    del batches
    assert not own_threads()
    assert loaded == [0, 1, 2, 3]


@pytest.mark.parametrize("good", [0, 3])
@pytest.mark.parametrize("error_type", [KeyError, SystemExit])
def test_an_exception_follows_the_batches_before_it(good, error_type):
    error, delivered = error_type(), []

    def source():
        yield from range(good)
        raise error

    with pytest.raises(error_type) as caught:
        delivered.extend(on_cpu(source()))
    assert caught.value is error
    assert delivered == list(range(good))
    assert not own_threads()


def test_abandoning_it_stops_the_loaders_workers():
    before = set(torch.multiprocessing.active_children())
    next(iter(on_cpu(DataLoader(range(100), num_workers=2))))
    assert set(torch.multiprocessing.active_children()) <= before


def test_a_workers_exception_stops_the_workers():
    before = set(torch.multiprocessing.active_children())
    with pytest.raises(IndexError):
        list(on_cpu(DataLoader(range(3), sampler=[0, 1, 9, 2], num_workers=2)))
    assert set(torch.multiprocessing.active_children()) <= before


def test_a_new_iteration_takes_persistent_workers_over_from_an_unfinished_one():
    prefetcher = on_cpu(DataLoader(range(20), 2, num_workers=2, persistent_workers=True, collate_fn=list))
    unfinished = iter(prefetcher)
    next(unfinished)
    assert samples(prefetcher) == list(range(20))
    with pytest.raises(RuntimeError, match="ended by set_epoch or by a newer iteration"):
        next(unfinished)


def test_a_shuffle_is_seeded_before_the_trainer_draws():
    loader = DataLoader(range(20), 2, shuffle=True, collate_fn=list)
    runs = []
    for batches in (loader, on_cpu(loader)):
        torch.manual_seed(0)
        runs.append([(batch, torch.rand(()).item()) for batch in batches])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("loader_type", [DataLoader, FixedWorkerLoader])
def test_epoch_length_and_attributes_are_the_loaders(loader_type):
    original = on_cpu(
        loader_type(TellsEpoch(), 2, sampler=DistributedSampler(range(4)), collate_fn=list, num_workers=1)
    )
    list(original)
    prefetcher = pickle.loads(pickle.dumps(original))
    prefetcher.set_epoch(3)
    assert list(prefetcher) == [[3, 3], [3, 3]]
    assert (len(prefetcher), prefetcher.sampler.epoch) == (2, 3)


def test_with_no_accelerator_it_only_prefetches(monkeypatch):
    monkeypatch.setattr(getattr(torch, "accelerator", torch.cuda), "is_available", lambda: False)
    batch = {"x": torch.ones(2)}
    assert next(iter(Prefetcher([batch]))) is batch
    with pytest.raises(ValueError, match="device must be an available device, but got device='cuda:1'"):
        Prefetcher([batch], "cuda:1")


def test_it_pins_with_the_device_of_the_thread_that_created_it(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
    if hasattr(torch, "accelerator"):  # It came with torch 2.6.
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", torch.cuda.current_device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: f"pinned on {getattr(current, 'index', 0)}")

    def nested(leaf, custom):
        return collections.OrderedDict(a=[leaf, "text"], b=Pair(leaf, (leaf,)), c=Frozen(leaf), d=custom)

    current.index = 3
    prefetcher = Prefetcher([nested(torch.ones(1), PinsItself())] * 2, to_device=False)
    current.index = 1
    batches = list(prefetcher)
    assert batches == [nested("pinned on 3", "pinned by its own method")] * 2
    assert (type(batches[0]), type(batches[0]["b"])) == (collections.OrderedDict, Pair)


def test_the_interpreter_exits_cleanly_in_mid_iteration():
    script = (
        "import torch; from repro_loader.reference import Prefetcher;"
        "batches = iter(Prefetcher(iter(lambda: [torch.ones(500, 500) @ torch.ones(500, 500)], None), depth=999));"
        "next(batches)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
