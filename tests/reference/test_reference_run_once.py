import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import FORK, PATIENCE, TellsEpochStream, add_noise, global_states, own_threads, samples
from torch.utils.data import get_worker_info

from repro_loader.reference import PackedList, RunOnceLoader, ShardedStream, round_robin, shard, shard_chunks

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LARGE = 2**17


def forked(source, *stages, workers=2, batch_size=1, **options):
    context = FORK if workers else None
    return RunOnceLoader(
        source,
        *stages,
        num_workers=workers,
        batch_size=batch_size,
        collate_fn=list,
        multiprocessing_context=context,
        **options,
    )


def tag(items):
    return ((get_worker_info().id, item) for item in items)


def by_worker(loader):
    found = {}
    for worker, item in samples(loader):
        found.setdefault(worker, []).append(item)
    return found


def large_chunks(count=6):
    return (np.full(LARGE, number, np.uint8) for number in range(count))


def first_bytes(chunks):
    return (int(chunk[0]) for chunk in chunks)


def test_broadcast_gives_every_worker_everything():
    assert by_worker(forked(range(10), tag)) == {0: list(range(10)), 1: list(range(10))}


def test_broadcast_then_shard_gives_evens_and_odds():
    assert by_worker(forked(range(10), shard, tag)) == {0: [0, 2, 4, 6, 8], 1: [1, 3, 5, 7, 9]}


def test_round_robin_gives_each_item_to_one_worker():
    assert by_worker(forked(range(7), tag, policy=round_robin, workers=3)) == {0: [0, 3, 6], 1: [1, 4], 2: [2, 5]}


def test_a_policy_of_ones_own_may_route_copy_and_drop():
    routes = {"a": [1], "b": [0, 1, 1], "c": [], "d": [0]}
    loader = forked("abcd", tag, policy=lambda position, item, workers: routes[item])
    assert by_worker(loader) == {0: ["b", "d"], 1: ["a", "b"]}


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 9), max_size=8),
    workers=st.integers(0, 3),
    buffer_size=st.integers(1, 3),
    batch_size=st.integers(1, 5),
)
def test_chunks_of_any_size_are_shared_out_evenly(sizes, workers, buffer_size, batch_size):
    numbers = itertools.count()
    chunks = [list(itertools.islice(numbers, size)) for size in sizes]
    loader = forked(chunks, shard_chunks, workers=workers, buffer_size=buffer_size, batch_size=batch_size)
    batches = list(loader)
    assert sorted(samples(batches)) == list(range(sum(sizes)))
    assert all(len({number % max(workers, 1) for number in batch}) == 1 for batch in batches)


def test_sharded_stream_is_a_stage_for_several_ranks():
    ranks = [samples(forked(range(9), partial(ShardedStream, num_replicas=2, rank=rank))) for rank in range(2)]
    assert ranks == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 0]]


def test_the_source_runs_once_an_epoch_in_this_process():
    runs = []

    def source():
        runs.append(os.getpid())
        yield os.getpid()

    loader = forked(source, workers=3)
    assert samples(loader) + samples(loader) == [os.getpid()] * 6
    assert runs == [os.getpid()] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_epochs_reach_the_source_and_the_seeds(workers):
    loader, before = forked(TellsEpochStream(), shard, partial(map, add_noise), workers=workers), global_states()
    epochs = []
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        epochs.append(samples(loader))
    assert [epoch for epoch, _ in epochs[1]] == [1] * 4
    assert len({noise for _, noise in epochs[0] + epochs[1]}) == 8
    assert epochs[2] == epochs[0]
    assert global_states() == before


@pytest.mark.parametrize("padding", [0, LARGE])
@pytest.mark.parametrize("workers", [0, 1])
def test_items_arrive_intact(workers, padding):
    grid = torch.arange(12).view(3, 4)
    tensors = [grid, grid.T, grid[1], grid[:1, 2], grid[:0], grid[1, 1], grid.bfloat16(), grid > 3, (grid * 1j).conj()]
    arrays = [grid.numpy(), grid.numpy().T, grid.numpy()[:, ::2], np.array(["x", None]), np.zeros(padding, np.uint8)]

    def compare(items):
        for item in items:
            torch.testing.assert_close(item["tensors"], tensors, rtol=0, atol=0)
            np.testing.assert_equal(item["arrays"], arrays)
            yield list(item["records"]), item["text"]

    item = {"tensors": tensors, "arrays": arrays, "records": PackedList([{"a": 1}]), "text": b"raw"}
    assert samples(forked([item], compare, workers=workers)) == [([{"a": 1}], b"raw")]


@linux_only
@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_workers_map_one_copy_and_their_writes_stay_private(make):
    both_wrote = FORK.Barrier(2)

    def inspect(chunks):
        for chunk in map(np.asarray, chunks):
            chunk[get_worker_info().id] = 0
            both_wrote.wait(PATIENCE)
            for line in Path("/proc/self/maps").read_text().splitlines():
                addresses, _, _, _, inode, *_ = line.split()
                low, high = (int(address, 16) for address in addresses.split("-"))
                if low <= chunk.ctypes.data < high:
                    yield int(inode), chunk[:2].tolist()

    (first_file, first), (second_file, second) = samples(forked([make(LARGE)], inspect))
    assert first_file == second_file != 0
    assert (first, second) == ([0, 1], [1, 0])


def test_a_source_may_reuse_its_buffer():
    def source():
        buffer = np.zeros(LARGE, np.uint8)
        for number in range(5):
            buffer[:] = number
            yield buffer

    assert samples(forked(source, list, first_bytes, workers=1)) == list(range(5))


def test_the_source_runs_ahead_but_only_so_far():
    loaded, far_enough = [], threading.Event()

    def source():
        for number in itertools.count():
            loaded.append(number)
            if number == 4:
                far_enough.set()
            yield number

    batches = iter(forked(source, workers=0, buffer_size=3))
    assert next(batches) == [0]
    assert far_enough.wait(PATIENCE)
    batches.close()
    assert loaded == [0, 1, 2, 3, 4]


def test_a_finished_worker_does_not_hold_up_the_rest():
    def first_worker_stops(items):
        return itertools.islice(items, 1 if get_worker_info().id == 0 else None)

    assert by_worker(forked(range(30), first_worker_stops, tag, stall_timeout=None)) == {0: [0], 1: list(range(30))}


def test_a_killed_worker_is_an_error():
    def second_worker_dies(items):
        for item in items:
            if get_worker_info().id == 1 and item == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            yield item

    with pytest.raises(RuntimeError, match=r"killed by signal|exited unexpectedly"):
        list(forked(range(100), second_worker_dies, stall_timeout=None))
    assert not own_threads()


def test_workers_that_drift_too_far_apart_time_out():
    def first_worker_discards(items):
        return (item for item in items if get_worker_info().id == 1)

    with pytest.raises(TimeoutError, match=r"workers \[\d\] took no item .* buffer_size=2 is too small"):
        list(forked(range(100), first_worker_discards, stall_timeout=0.5))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sources_own_exception_follows_its_items(workers):
    error, delivered = OSError("the socket closed"), []

    def source():
        yield from range(4)
        raise error

    with pytest.raises(OSError, match="the socket closed") as caught:
        delivered.extend(forked(source, shard, workers=workers))
    assert caught.value is error
    assert delivered == [[0], [1], [2], [3]]


def failing_stage(chunks):
    yield next(first_bytes(chunks))
    raise KeyError("in a stage")


def finish():
    assert len(list(forked(large_chunks, first_bytes))) == 12


def abandon():
    assert next(iter(forked(large_chunks(200), first_bytes))) == [0]


def fail():
    with pytest.raises(KeyError, match="in a stage"):
        list(forked(large_chunks, failing_stage))


def open_files():
    gc.collect()
    links = [Path(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return [os.readlink(link) for link in links if link.is_symlink()]


@linux_only
@pytest.mark.parametrize("ending", [finish, abandon, fail])
def test_nothing_is_left_behind(ending):
    files, children = open_files(), set(multiprocessing.active_children())
    ending()
    assert not own_threads()
    assert set(multiprocessing.active_children()) <= children
    # Pipes are left out: they belong to torch's queues, whose feeder threads close them a moment later.
    assert {name for name in open_files() if not name.startswith("pipe:")} <= set(files)
    assert not [area for area in psutil.Process().memory_maps() if "repro-loader-chunk" in area.path]


def test_abandoning_closes_the_source():
    closed = threading.Event()

    def source():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    next(iter(forked(source)))
    assert closed.is_set()
