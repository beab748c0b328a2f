"""Each case runs in a spawned process, since a CUDA context in pytest's own would spoil every later fork."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import ClassVar

import pytest
import torch

from repro_loader.reference import Prefetcher

# Unlike is_available(), device_count() asks NVML and leaves the driver uninitialised.
DEVICES = torch.cuda.device_count()
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not DEVICES, reason="needs a CUDA device")]
# About a second of GPU time.
BUSY_CYCLES = 2 * 10**9


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda case: pool.submit(case).result(120)


@dataclasses.dataclass
class Labelled:
    label: torch.Tensor


def nested_batch_on_device():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    (batch,) = Prefetcher([{"x": [torch.arange(3)], "y": Labelled(torch.tensor(7)), "packed": packed}])
    tensors = batch["x"][0], batch["y"].label, batch["packed"].data, batch["packed"].batch_sizes
    return [(tensor.device.type, tensor.tolist()) for tensor in tensors]


def test_batches_arrive_on_the_device(run):
    assert run(nested_batch_on_device) == [("cuda", [0, 1, 2]), ("cuda", 7), ("cuda", [1.0, 1.0]), ("cpu", [1, 1])]


def pinned_only():
    (batch,) = Prefetcher([Labelled(torch.ones(4))], to_device=False)
    return batch.label.device.type, batch.label.is_pinned()


def test_pinning_without_copying(run):
    assert run(pinned_only) == ("cpu", True)


class RecordsCopies(torch.Tensor):
    streams: ClassVar[list] = []

    def to(self, *args, **kwargs):
        self.streams.append((torch.cuda.current_stream() != torch.cuda.default_stream(), self.is_pinned()))
        # The consumer would read the batch before it is there, unless it waits for this stream.
        torch.cuda._sleep(BUSY_CYCLES // 10)
        return self.as_subclass(torch.Tensor).to(*args, **kwargs)


def slow_copies():
    batches = [torch.full((1024,), number).as_subclass(RecordsCopies) for number in range(1, 5)]
    return [batch.sum().item() // 1024 for batch in Prefetcher(batches)], RecordsCopies.streams


def test_copies_run_from_pinned_memory_on_a_side_stream_that_the_consumer_waits_for(run):
    assert run(slow_copies) == ([1, 2, 3, 4], [(True, True)] * 4)


def slow_consumer():
    prefetcher = Prefetcher([torch.full((2**20,), number) for number in range(20)])
    # A first pass warms the allocators, whose first calls would wait for the GPU.
    for cycles in (0, BUSY_CYCLES):
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        sums = [batch.sum() for batch in prefetcher]
    return [total.item() // 2**20 for total in sums]


def test_memory_is_not_reused_while_the_consumer_has_yet_to_read_it(run):
    assert run(slow_consumer) == list(range(20))


def on_second_device():
    with torch.cuda.device(1):
        prefetcher = Prefetcher([torch.ones(1)])
    return [batch.device.index for batch in prefetcher]


@pytest.mark.skipif(DEVICES < 2, reason="needs two CUDA devices")
def test_the_creating_threads_device_is_used(run):
    assert run(on_second_device) == [1]
