"""Batches that no DataLoader made, and targets that are no iterables."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness_parts import Rows, check_named, found, judge, sharded
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from repro_loader import UsageError, check
from repro_loader.history.values.cutting import cut_into_rows
from repro_loader.history.values.fields import WHOLE


@dataclasses.dataclass
class Pair:
    x: object
    y: object


SHAPES = {
    "a tensor": lambda ids: torch.tensor(ids)[:, None] * torch.ones(3),
    "a tuple of arrays": lambda ids: (np.array(ids) / 2, np.array(ids) % 2),
    "five fields of one type": lambda ids: tuple(torch.tensor(ids)[:, None].repeat(1, n) for n in (4, 2, 4, 1, 1)),
    "a list of tensors": lambda ids: [torch.tensor(ids).bfloat16()[:, None], torch.tensor(ids) % 2],
    "text and a scalar": lambda ids: {
        "text": [f"line {n}" for n in ids],
        "y": np.array(ids) % 2,
        "task": 1,
    },
    "a list of samples": lambda ids: [{"id": n, "boxes": [[n]] * (n % 3)} for n in ids],
    "a list of numbers": list,
    "ragged fields": lambda ids: tuple(zip(*((torch.ones(1 + n % 3) * n, {"label": n % 2}) for n in ids), strict=True)),
    "an object": lambda ids: Pair(torch.tensor(ids), None),
    "two views": lambda ids: ([torch.tensor(ids) * 1.0, torch.tensor(ids) * 2.0], torch.tensor(ids) % 2),
}


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_a_row_is_the_same_in_any_batch_and_differs_from_other_rows(make):
    one, other = (cut_into_rows(make(ids), WHOLE).contents().tolist() for ids in ([4, 5, 6, 7], [6, 5, 1, 10, 2]))
    assert (len(one), len(other), len({*one, *other})) == (4, 5, 7)
    assert one[1:3] == other[1::-1]


@pytest.mark.parametrize("value", [7, "text", {"id": 1}, torch.tensor(1), []])
def test_a_value_with_no_axis_is_not_cut(value):
    assert cut_into_rows(value, WHOLE) is None


class Reader:
    """It has no `__iter__`, as is usual in pre-training code."""

    def __init__(self, first, stride):
        self.position, self.stride = first, stride

    def next_batch(self):
        rows = (self.position + torch.arange(4)) % 48
        self.position += self.stride
        return rows[:, None] * torch.ones(2), rows % 2


class Getter(Reader):
    get_batch, next_batch = Reader.next_batch, None


class Once(Reader):
    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= 48:
            raise StopIteration
        return self.next_batch()


@pytest.mark.parametrize("kind", [Reader, Getter, Once])
def test_an_iterator_or_an_object_with_a_batch_method_is_a_target(kind):
    report = judge(lambda env: kind(4 * env.rank, 4 * env.world_size), "coverage", workers=0)
    assert (found(report), check_named(report, "missing-samples").status) == ({}, "passed")
    broken = judge(lambda env: kind(env.rank, 4 * env.world_size), "coverage", workers=0)
    assert found(broken) == {"shard-overlap": "error"}


def test_a_batch_method_that_takes_arguments_is_refused():
    class Splits:
        def get_batch(self, split):
            return split

    with pytest.raises(UsageError, match=r"Splits.get_batch\(\) takes arguments"):
        check(lambda env: Splits(), profile="quick")


@pytest.mark.parametrize(("step", "expected"), [(0, {}), (100, {"shard-overlap": "error"})])
def test_a_sampler_may_yield_whole_batches(step, expected):
    def build(env):
        batches = BatchSampler(DistributedSampler(range(48), seed=step * env.rank), 4, drop_last=False)
        return DataLoader(TensorDataset(torch.arange(48)), batch_size=None, sampler=batches)

    report = judge(build, "coverage", workers=0)
    assert (found(report), "index" in report.notes[0]) == (expected, True)


@pytest.mark.parametrize("cut_short", [False, True])
def test_no_experiment_hangs_a_loop_in_which_only_the_first_rank_loads(cut_short):
    def loop(env):
        loader = DataLoader(range(48), 4 * env.world_size, num_workers=env.num_workers)
        for _ in env.epochs():
            batches = iter(loader) if env.rank == 0 else itertools.repeat(None, len(loader))
            for batch in batches:
                dist.broadcast_object_list(box := [batch])
                yield box[0][env.rank :: env.world_size]
            dist.barrier()

    report = check(
        loop, profile="quick", ranks=2, workers=2, delays="off", timeout=20, max_batches=3 if cut_short else None
    )
    assert (found(report), check_named(report, "hang").status) == ({}, "passed")
    assert check_named(report, "unpicklable").status == "passed"


def test_a_modules_state_promises_no_position():
    class Table(Rows, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.length = 24

    report = judge(lambda env: sharded(Table(), env), "resume", ranks=1, workers=0)
    assert (found(report), check_named(report, "resume-mismatch").status) == ({}, "not-checked")


def test_a_resume_is_tried_in_the_last_epoch():
    class Phases:
        epoch = done = 0

        def __iter__(self):
            for self.done in range(self.done + 1, 7):  # noqa: B020
                yield self.done + 10 * (self.epoch == 2)
            self.epoch, self.done = self.epoch + 1, 0

        def state_dict(self):
            return {"epoch": min(self.epoch, 1), "done": self.done}

        def load_state_dict(self, state):
            vars(self).update(state)

    (finding,) = judge(lambda env: Phases(), "resume", ranks=1, workers=0, epochs=3).findings
    assert finding.message.startswith("Resumed after 3 batches of epoch 2")


@pytest.mark.parametrize("reseeds", [False, True])
def test_a_batchers_own_shuffle_is_checked_for_repeating(reseeds):
    class Batcher:
        def __iter__(self):
            generator = torch.Generator().manual_seed(0) if reseeds else None
            return iter(torch.randperm(48, generator=generator).split(8))

    report = judge(lambda env: Batcher(), "randomness", ranks=1, workers=0)
    assert check_named(report, "repeated-epoch").status == ("failed" if reseeds else "passed")
    assert not any("set_epoch" in finding.fix for finding in report.findings)


def test_the_witness_of_an_endless_overlap_names_both_ranks():
    def build(env):
        return DataLoader(range(48), 4, sampler=itertools.cycle(range(0, 48, env.world_size)))

    (finding,) = judge(build, "coverage", ranks="1,2", workers=0).findings
    assert finding.witness[0] == "sample 0 came from rank 0 (batch 0), rank 1 (batch 0)"


@pytest.mark.parametrize(("written", "expected"), [(5000, {}), (2000, {"dominant-sample": "warning"})])
def test_a_replay_buffer_must_draw_only_rows_that_were_written(written, expected):
    def build(env):
        fields = [torch.zeros(5000, width) for width in (4, 2, 4, 1, 1)]
        for field in fields[:3]:
            field[:written].normal_()
        fields[4][:written, 0] = torch.arange(written) % 50 != 49  # It says that an episode goes on.
        return (tuple(field[rows] for field in fields) for rows in torch.randint(5000, (40, 32)))

    report = judge(build, "quality", ranks=1)
    assert (found(report), check_named(report, "dominant-sample").status != "not-checked") == (expected, True)
