"""One fault gets one verdict, whatever the batch's layout, the number of loaders or the way to loop over them."""

import itertools
import random
from collections import deque
from operator import itemgetter

import pytest
import torch
from harness_parts import Rows, Stream, check_named, found, judge, sharded
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

ALONE = {"ranks": 1, "workers": 0, "start": "fork"}
TWO = {**ALONE, "ranks": (1, 2), "epochs": 1, "seeding": "same"}


def series(number):
    return torch.arange(2.0 + number % 5) + 10 * number


LAYOUTS = {
    "time first": lambda ids: torch.stack([series(5 * n) for n in ids], dim=1),
    "padded with -1": lambda ids: {"x": pad_sequence(list(map(series, ids)), batch_first=True, padding_value=-1)},
    "ragged lists": lambda ids: {"x": [series(n).long().tolist() for n in ids]},
}


@pytest.mark.parametrize("collate", LAYOUTS.values(), ids=LAYOUTS)
def test_the_unit_does_not_depend_on_the_layout(collate):
    def batches(ids):
        return [collate(ids[start : start + 4]) for start in range(0, len(ids), 4)]

    right = judge(lambda env: batches(range(env.rank, 48, env.world_size)), "coverage", **TWO)
    assert (found(right), check_named(right, "missing-samples").status) == ({}, "passed")
    wrong = judge(lambda env: batches(range(0, 48, env.world_size)), "coverage", **TWO)
    assert [each.message for each in wrong.findings] == [
        "The data has 48 samples. In epoch 0, 24 deliveries are repeats, and 24 never come."
    ]


@pytest.mark.parametrize("is_right", [True, False])
def test_each_of_the_loaders_that_a_step_joins_is_judged_by_itself(is_right):
    def train(env):
        second = DistributedSampler(Rows(48), env.world_size, env.rank * is_right)
        for _ in env.epochs():
            yield from zip(sharded(Rows(), env), DataLoader(Rows(48), 8, sampler=second), strict=True)

    report = judge(train, "coverage", **TWO)
    assert check_named(report, "shard-overlap").status == ("passed" if is_right else "failed")
    assert is_right or report.findings[0].witness[0].startswith("loader 2 of the 2")


def test_a_cycle_is_not_blamed_on_set_epoch():
    def train(env):
        batches = itertools.cycle(DataLoader(Rows(), 4, shuffle=True))
        for _ in env.epochs():
            yield from itertools.islice(batches, 6)

    (finding,) = judge(train, "randomness", **ALONE).findings
    assert (finding.name, finding.severity, "itertools.cycle" in finding.fix) == ("repeated-epoch", "error", True)


@pytest.mark.parametrize(
    ("seed_of", "expected"),
    [
        (lambda epoch: None, {}),
        (lambda epoch: 0, {"repeated-epoch": "warning"}),
        (lambda epoch: max(0, epoch - 1), {"repeated-epoch": "error"}),
    ],
    ids=["never", "once", "an epoch late"],
)
def test_an_order_that_comes_again_is_judged_by_when_it_was_shuffled(seed_of, expected):
    def train(env):
        seeds = map(seed_of, range(3))
        orders = [range(24) if seed is None else random.Random(seed).sample(range(24), 24) for seed in seeds]
        for epoch in env.epochs():
            yield from DataLoader(Rows(), 4, sampler=orders[epoch])

    assert found(judge(train, "randomness", **ALONE)) == expected


class Pieces(torch.utils.data.IterableDataset):
    def __init__(self):
        self.waiting = deque()

    def __iter__(self):
        for start in range(0, 24, 3):
            self.waiting.extend(torch.arange(start, start + 3))
            while self.waiting:
                yield self.waiting.popleft()


def test_a_datasets_own_queue_is_no_changed_source():
    assert found(judge(lambda env: DataLoader(Pieces(), 4), "state", **ALONE)) == {}


def test_a_pass_on_the_start_of_an_endless_stream_says_so():
    class Endless(Stream):
        def __iter__(self):
            number, step = self.make()
            while True:
                yield torch.tensor([number])
                number += step

    def build(env):
        place = env.rank, env.world_size
        return DataLoader(Endless(lambda: place), 4)

    report = judge(build, "coverage", max_batches=16, **TWO)
    assert (check_named(report, "shard-overlap").status, check_named(report, "missing-samples").status) == (
        "passed",
        "not-checked",
    )
    assert "on the first 16 batches of an endless stream" in str(report).splitlines()[-1]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_workers_that_are_copies_show_behind_a_wrapper_that_regroups_an_endless_stream(is_sharded):
    def build(env):
        def make(reader, team):
            passes = (random.Random(number).sample(range(90), 90) for number in itertools.count())
            samples = ({"name": f"{each}.jpg", "is_wide": each % 2} for order in passes for each in order)
            return itertools.islice(samples, reader, None, team) if is_sharded else samples

        class Grouped:
            def __iter__(self):
                groups = [], []
                for sample in DataLoader(Stream(make), num_workers=env.num_workers, collate_fn=itemgetter(0)):
                    (group := groups[sample["is_wide"]]).append(sample)
                    if len(group) == 4:
                        yield group[:]
                        group.clear()

        return Grouped()

    report = judge(build, "coverage", ranks=1, max_batches=70)
    assert found(report) == ({} if is_sharded else {"shard-overlap": "error"})
