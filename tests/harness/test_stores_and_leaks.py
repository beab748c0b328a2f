"""Stored data that loading changes, and things that pile up."""

import dataclasses
import fcntl
import functools
import itertools
import random

import numpy as np
import pandas
import pytest
import torch
from harness_parts import Rows, Stream, check_named, found, judge, sharded
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

ALONE = {"ranks": 1, "workers": 0}
SIZE = 16


@dataclasses.dataclass
class Record:
    width: int


class Stored:
    """`read(store, index, epoch)` gives a sample."""

    def __init__(self, store, read):
        self.store, self.read, self.epoch = store, read, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.read(self.store, index, self.epoch)


def mask(store, index, epoch):
    store[index][epoch] = 0
    return float(sum(store[index]))


def paint(store, index, epoch):
    store[index].putpixel((epoch, 0), 0)
    return np.array(store[index])


def halve(store, index, epoch):
    store[index].width //= 2
    return store[index].width


def scale(store, index, epoch):
    store.loc[index, "x"] /= 2
    return store.loc[index, "x"]


def cache_then_scale(store, index, epoch):
    row = store.setdefault(index, np.full(2, index + 1.0))
    row /= 2
    return row.copy()


MUTATING = {
    "masks in arrays": (lambda: [np.full(4, n + 1.0) for n in range(SIZE)], mask),
    "masks in one tensor": (lambda: torch.arange(1.0, 1 + 4 * SIZE).view(SIZE, 4), mask),
    "masks in lists": (lambda: [[n + 1.5] * 4 for n in range(SIZE)], mask),
    "masks in bytes": (lambda: [bytearray([n + 1] * 4) for n in range(SIZE)], mask),
    "images": (lambda: [Image.new("L", (4, 1), n + 1) for n in range(SIZE)], paint),
    "records": (lambda: [Record(1024 + n) for n in range(SIZE)], halve),
    "a frame": (lambda: pandas.DataFrame({"x": np.arange(1.0, SIZE + 1)}), scale),
    "a cache": (dict, cache_then_scale),
}


def count_visits(store, index, epoch):
    store[index] += 1
    return index, int(store[index])


def decode_once(store, index, epoch):
    store[index] = int(store[index])
    return store[index]


def fill_lazily(store, index, epoch):
    store[index] = index
    return store[index].copy()


def through_scratch(store, index, epoch):
    store[:] = index + epoch
    return store.copy()


HARMLESS = {
    "visits": (lambda: np.zeros(SIZE, int), count_visits),
    "decoded on first use": (lambda: [str(n + 1) for n in range(SIZE)], decode_once),
    "a cache in one array": (lambda: np.full((SIZE, 2), np.nan), fill_lazily),
    "a scratch buffer": (lambda: np.ones(3), through_scratch),
    "a scratch buffer as long as the data": (lambda: np.ones(4 * SIZE), through_scratch),
}


@pytest.mark.parametrize(("make", "read"), MUTATING.values(), ids=MUTATING)
def test_a_change_to_the_store_is_seen_whatever_is_stored(make, read):
    (finding,) = judge(lambda env: sharded(Stored(make(), read), env), "state", **ALONE).findings
    assert (finding.name, "dataset.store" in finding.message) == ("mutated-source", True)


@pytest.mark.parametrize(("make", "read"), HARMLESS.values(), ids=HARMLESS)
def test_counters_caches_and_scratch_are_no_data(make, read):
    report = judge(lambda env: sharded(Stored(make(), read), env), "state", **ALONE)
    assert (found(report), check_named(report, "mutated-source").status) == ({}, "passed")


class Shuffling(IterableDataset):
    def __init__(self, scales):
        self.rows, self.epoch, self.scales = [np.full(2, n + 1.0) for n in range(SIZE)], 1, scales

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.rows)
        for row in self.rows:
            row /= 1 + self.scales
            yield row.copy(), self.epoch


@pytest.mark.parametrize("in_a_loader", [True, False])
@pytest.mark.parametrize(("scales", "expected"), [(True, {"mutated-source": "error"}), (False, {})])
def test_a_stream_may_count_and_shuffle_but_not_scale_in_place(scales, expected, in_a_loader):
    class Plain:
        def __init__(self, stream):
            self.stream = stream

        def __iter__(self):
            return iter(self.stream)

    def build(env):
        stream = ChainDataset([Shuffling(scales) for _ in range(4)])
        return DataLoader(stream, 4) if in_a_loader else Plain(stream)

    assert found(judge(build, "state", **ALONE)) == expected


def test_a_stream_may_fill_one_buffer_for_each_batch():
    class Filling(IterableDataset):
        buffer, epoch = np.ones((8, 2)), 0

        def __iter__(self):
            self.epoch += 1
            for batch in range(4):
                self.buffer[:] = np.arange(16).reshape(8, 2) + 16 * batch + 64 * self.epoch
                yield self.buffer.copy()

    report = judge(lambda env: DataLoader(Filling(), None), "state", **ALONE)
    assert (found(report), check_named(report, "mutated-source").status) == ({}, "passed")


def test_an_endless_stream_is_read_no_further_than_max_batches():
    def numbers(*place):
        for number in itertools.count():
            assert number < 20, "read too far"
            yield number

    report = judge(lambda env: DataLoader(Stream(numbers), 2), "state", max_batches=4, **ALONE)
    assert (found(report), check_named(report, "mutated-source").status) == ({}, "passed")


@pytest.mark.parametrize(("limit", "expected"), [(10, {}), (None, {"leak": "error"})])
def test_a_bounded_cache_is_no_leak_and_a_leak_is_named(limit, expected, tmp_path):
    (file := tmp_path / "shard").touch()

    def build(env):
        reader, passes = functools.lru_cache(limit)(lambda number: file.open()), itertools.count()
        return DataLoader(Stream(lambda *place: reader(next(passes)) and range(4)), 2)

    report = judge(build, "resources", **ALONE)
    assert found(report) == expected
    assert not expected or report.findings[0].witness[0].endswith(f"what grows is {file}")


@pytest.mark.parametrize(("lock", "expected"), [(fcntl.flock, {"shared-handle": "error"}), (fcntl.lockf, {})])
def test_flock_on_an_inherited_descriptor_guards_nothing(lock, expected, tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(24)))

    class Records(Rows):
        def __getitem__(self, index):
            lock(self.file, fcntl.LOCK_EX)
            record = self.file.seek(index), self.file.read(1)
            lock(self.file, fcntl.LOCK_UN)
            return record

    def build(env):
        (records := Records()).file = (tmp_path / "records").open("r+b", buffering=0)
        return sharded(records, env)

    assert found(judge(build, "state", ranks=1, workers=2, start="fork")) == expected


@pytest.mark.parametrize(("kept", "severity"), [("tally", "error"), ("number", "warning")])
def test_an_overwritten_field_is_an_error_if_a_wrapper_passes_it_on(kept, severity):
    def samples(*place):
        tally = [0]
        for number in range(24):
            tally[0] += 1
            yield {"number": number, "tally": tally}

    class Unwrapping(DataLoader):
        def __iter__(self):
            return ({kept: batch[kept]} for batch in super().__iter__())

    assert found(judge(lambda env: Unwrapping(Stream(samples), 4), "state", **ALONE)) == {"reused-buffer": severity}


@pytest.mark.parametrize(("copy", "expected"), [(False, {"reused-buffer": "error"}), (True, {})])
def test_a_reused_buffer_is_one_finding_beyond_the_closely_watched_samples_too(copy, expected):
    class Buffered(Rows):
        buffer = torch.zeros(2)

        def __getitem__(self, index):
            self.buffer.fill_(index)
            return self.buffer.clone() if copy else self.buffer

    assert found(judge(lambda env: sharded(Buffered(240), env), "state", "determinism")) == expected
