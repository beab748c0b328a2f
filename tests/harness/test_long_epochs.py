"""Epochs that are too long to record sample by sample."""

import itertools
import os
import random

import pytest
import torch
from harness_parts import Rows, Stream, check_named, found, judge, sharded, worker
from torch.utils.data import DataLoader, DistributedSampler, random_split

from repro_loader import CheckFailed, assert_disjoint

SIZE = 200_000


class Counting(Rows):
    """Appends a byte to a file for each sample that is loaded."""

    def __init__(self, length, tally):
        self.length, self.tally = length, tally

    def __getitem__(self, index):
        with open(self.tally, "ab") as file:
            file.write(b".")
        return index


def test_coverage_of_a_large_dataset_is_checked_in_full_without_loading_it(real_path):
    def build(env):
        return sharded(Counting(SIZE, real_path / "tally"), env, 8)

    report = judge(build, "coverage", "randomness", profile="standard", workers=0)
    assert (found(report), check_named(report, "missing-samples").status) == ({}, "passed")
    assert any("indices requested, contents not checked" in note for note in report.notes)
    assert os.path.getsize(real_path / "tally") < SIZE / 5  # by all runs together


def test_a_short_run_with_another_seed_leaves_the_coverage_of_whole_epochs_checked():
    report = judge(lambda env: sharded(range(600), env, 2), "coverage", "randomness", profile="standard", workers=0)
    assert any(trace.truncated and trace.scenario.seed for trace in report.traces)
    assert check_named(report, "missing-samples").status == "passed"


class Slipping(DistributedSampler):
    """Right for the first nine tenths of the epoch."""

    def __iter__(self):
        indices = list(super().__iter__())
        cut = len(indices) * 9 // 10
        return iter(indices[:cut] + [index - self.rank for index in indices[cut:]])


def test_a_fault_far_beyond_the_loaded_prefix_is_found():
    def build(env):
        return DataLoader(range(SIZE), 8, sampler=Slipping(range(SIZE), shuffle=False))

    (finding,) = judge(build, "coverage", workers=0).findings
    assert (finding.name, finding.scenario.ranks) == ("shard-overlap", 2)
    assert (
        finding.message
        == "The data has 200000 samples. In epoch 0, 10000 deliveries are repeats, and 10000 never come."
    )
    assert finding.witness[0] == "sample 180000 came from rank 0 (batch 11250), rank 1 (batch 11250)"


def test_uneven_ranks_and_a_wrong_length_show_in_the_indices():
    class Overstated(DistributedSampler):
        def __len__(self):
            return super().__len__() + 8

    uneven = judge(
        lambda env: DataLoader(range(SIZE + 1), 1, sampler=range(env.rank, SIZE + 1, env.world_size)),
        "coverage",
        workers=0,
    )
    assert found(uneven) == {"uneven-ranks": "error"}
    overstated = judge(lambda env: DataLoader(range(SIZE), 8, sampler=Overstated(range(SIZE))), "coverage", workers=0)
    assert found(overstated) == {"wrong-length": "error"}


@pytest.mark.parametrize(("split", "expected"), [(True, {}), (False, {"shard-overlap": "error"})])
def test_a_long_stream_is_read_to_its_end(split, expected):
    def build(env):
        stream = Stream(lambda worker, team: range(worker, 12_000, team) if split else range(12_000))
        return DataLoader(stream, 100, num_workers=env.num_workers)

    report = judge(build, "coverage", ranks=1)
    assert (found(report), check_named(report, "missing-samples").status) == (expected, "passed")


def test_an_endless_stream_of_new_samples_says_what_was_not_checked():
    report = judge(lambda env: DataLoader(Stream(lambda *_: itertools.count()), 4), "coverage", ranks=1, workers=0)
    assert (found(report), check_named(report, "missing-samples").status) == ({}, "not-checked")


def test_noise_that_begins_late_shows_as_far_as_max_batches_reaches():
    class LateNoise(Rows):
        def __getitem__(self, index):
            return os.urandom(4) if index == 9000 else b""

    options = {"ranks": 1, "workers": 0, "delays": "off"}
    assert found(judge(DataLoader(LateNoise(SIZE), 100), "determinism", **options, max_batches=50)) == {}
    late = judge(DataLoader(LateNoise(SIZE), 100), "determinism", **options, max_batches=100)
    assert found(late) == {"nondeterministic": "error"}
    assert late.findings[0].witness[0].startswith("rank 0, epoch 0, batch 90")


def test_large_splits_are_compared_by_their_indices():
    def part(number, seed):
        halves = random_split(range(SIZE), [0.9, 0.1], torch.Generator().manual_seed(seed))
        return DataLoader(halves[number], 8)

    options = {"profile": "quick", "ranks": 1, "workers": 0}
    assert assert_disjoint(lambda: part(0, 1), lambda: part(1, 1), **options).ok
    with pytest.raises(CheckFailed, match=r"have 1\d{4} samples in common"):
        assert_disjoint(lambda: part(0, 1), lambda: part(1, 2), **options)


class MadeFromItsIndex(Rows):
    def __getitem__(self, index):
        return random.Random(index).random()


def test_data_that_is_drawn_from_its_index_is_no_error_where_prefixes_have_few_samples_in_common():
    report = judge(lambda env: sharded(MadeFromItsIndex(100_000), env, 16), "randomness")
    assert found(report) == {"repeated-epoch": "warning"}


@pytest.mark.parametrize(
    ("order", "findings"),
    [
        (lambda number: random.Random(0).sample(range(40), 40), {"repeated-epoch": "warning"}),
        (lambda number: random.Random(number).sample(range(40), 40), {}),
        (lambda number: [7 * index % 40 for index in range(40)], {}),
    ],
    ids=["one shuffle", "a shuffle for each pass", "no shuffle"],
)
def test_an_endless_stream_must_not_repeat_a_shuffled_order(order, findings):
    def build(env):
        return DataLoader(Stream(lambda *_: itertools.chain.from_iterable(map(order, itertools.count()))), 4)

    assert found(judge(build, "randomness", ranks=1, workers=0)) == findings


@pytest.mark.parametrize("is_split", [True, False])
def test_a_limit_for_each_worker_makes_a_longer_epoch_and_no_copies(is_split):
    class Limited(Stream):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            number, count = worker() if is_split else (0, 1)
            order = random.Random(self.epoch).sample(range(200), 200)
            return ({"id": index, "noise": random.random()} for index in order[number::count][:100])

    report = judge(lambda env: DataLoader(Limited(None), 4, num_workers=env.num_workers), "coverage", ranks=1)
    assert found(report) == ({} if is_split else {"shard-overlap": "error"})
