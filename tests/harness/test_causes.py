"""Findings name their cause, and draws are judged by what they do."""

import itertools
import os
import random
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from harness_parts import Rows, Stream, check_named, found, judge, sharded, worker
from torch.utils.data import DataLoader, IterableDataset


class Extra(Rows):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def __getitem__(self, index):
        return {"id": index, "extra": self.extra(index)}


@pytest.mark.parametrize(
    ("extra", "source"),
    [
        (lambda index: np.random.RandomState().rand(), "OS entropy"),
        (lambda index: random.Random().random(), "OS entropy"),
        (lambda index: np.random.RandomState(time.time_ns() % 2**32).rand(), "the clock"),
        (lambda index: random.Random(os.getpid()).random(), "the process id"),
    ],
)
def test_nondeterminism_names_its_source_and_line(extra, source):
    finding = judge(lambda env: sharded(Extra(extra), env), "determinism", ranks=1, workers=0).findings[0]
    assert finding.message.startswith(f"Two runs with the same seed differ: it reads {source}")
    assert finding.location == f"{__file__}:{extra.__code__.co_firstlineno}"
    assert "batch 0, field 'extra'" in finding.witness[0]


def test_entropy_that_a_seed_replaces_is_not_blamed():
    def extra(index):
        generator = random.Random()
        generator.seed(os.getpid())
        return generator.random()

    finding = judge(lambda env: sharded(Extra(extra), env), "determinism", ranks=1, workers=0).findings[0]
    assert finding.message == "Two runs with the same seed differ: it reads the process id."


def test_a_global_generator_used_at_import_is_named(tmp_path):
    (tmp_path / "table.py").write_text("import torch\nTABLE = torch.rand(8)\ndef build(env): return list(TABLE)\n")
    finding = judge(f"{tmp_path}/table.py:build", "determinism", ranks=1, workers=0).findings[0]
    assert "the state of torch at import" in finding.message


def test_the_hash_seed_and_directory_order_are_varied(tmp_path):
    for name in "abcdef":
        (tmp_path / name).touch()
    options = {"profile": "standard", "ranks": 1, "workers": 0}
    assert "hash seed" in judge(lambda env: list(set("abcdefghij")), "determinism", **options).findings[0].message
    listing = judge(lambda env: list(tmp_path.glob("*")), "determinism", **options).findings[0]
    assert ("directory order" in listing.message, listing.severity) == (True, "warning")
    assert found(judge(lambda env: sorted(tmp_path.glob("*")), "determinism", **options)) == {}


class Shuffled(IterableDataset):
    """All readers shuffle alike and then take their share. `noise` picks the generator that augments."""

    def __init__(self, env, noise):
        self.env, self.noise, self.epoch = env, noise, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        reader, team = worker()
        shared = random.Random(f"{self.env.seed}/{self.epoch}")
        for value in shared.sample(range(48), 48)[reader::team]:
            yield {"id": value, "x": value + (shared if self.noise == "shared" else random).random()}


@pytest.mark.parametrize(("noise", "expected"), [("own", {}), ("shared", {"duplicate-randomness": "error"})])
def test_a_shared_shuffle_is_right_and_shared_noise_is_wrong(noise, expected):
    report = judge(lambda env: DataLoader(Shuffled(env, noise), 4, num_workers=env.num_workers), "randomness", ranks=1)
    assert found(report) == expected


def test_readers_may_each_make_the_whole_stream_and_keep_a_share():
    def make(reader, team):
        rng = np.random.default_rng(0)
        return itertools.islice((rng.normal(size=2) for _ in range(24)), reader, None, team)

    report = judge(
        lambda env: DataLoader(Stream(make), 4, num_workers=env.num_workers), "randomness", ranks=1, epochs=1
    )
    assert (found(report), check_named(report, "duplicate-randomness").status) == ({}, "passed")


def test_a_shuffle_that_is_made_once_warns_and_a_cached_epoch_fails():
    def once(env):
        return DataLoader(Rows(), 4, sampler=random.sample(range(24), 24))

    def cached(env):
        batches = itertools.cycle(DataLoader(Rows(), 4, shuffle=True))
        for _ in env.epochs():
            yield from itertools.islice(batches, 6)

    options = {"profile": "standard", "ranks": 1, "workers": 0}
    assert found(judge(once, "randomness", **options)) == {"repeated-epoch": "warning"}
    assert found(judge(cached, "randomness", **options)) == {"repeated-epoch": "error"}


def test_a_collate_function_that_pads_stored_lists_in_place():
    def pad(rows):
        for row in rows:
            row += [0] * (4 - len(row))
        return torch.tensor(rows)

    rows = [[number] * (1 + number % 3) for number in range(12)]
    (finding,) = judge(lambda env: DataLoader(rows, 4, collate_fn=pad), "state", ranks=1, workers=0).findings
    assert (finding.name, "dataset[" in finding.message) == ("mutated-source", True)


@pytest.mark.parametrize(("guarded", "expected"), [(True, {}), (False, {"shared-handle": "error"})])
def test_workers_may_share_an_offset_if_they_take_turns(guarded, expected, tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(24)))

    def build(env):
        file, lock = (tmp_path / "records").open("rb", buffering=0), env.lock("file") if guarded else nullcontext()

        def read(index):
            with lock:
                return file.seek(index), file.read(1)

        return sharded(Extra(read), env)

    assert found(judge(build, "state", ranks=1, workers=2, start="fork")) == expected


class Keyed(Rows):
    def __init__(self, seed_of):
        super().__init__()
        self.seed_of, self.epoch = seed_of, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, torch.rand(2, generator=torch.Generator().manual_seed(self.seed_of(self.epoch, index)))


@pytest.mark.parametrize(
    ("seed_of", "expected"),
    [
        (lambda epoch, index: epoch + index, {}),
        (lambda epoch, index: (epoch << 32) + index, {"repeated-epoch": "warning"}),
        (lambda epoch, index: epoch, {"duplicate-randomness": "error"}),
    ],
    ids=["added", "bits that torch drops", "one seed for all samples"],
)
def test_a_generator_made_inside_a_fetch(seed_of, expected):
    assert found(judge(lambda env: sharded(Keyed(seed_of), env), "randomness", ranks=1, workers=0)) == expected


def test_a_draw_with_no_effect_is_ignored():
    def build(env):
        rng = np.random.default_rng(0)
        return sharded(Extra(lambda index: rng.integers(100) * 0), env)

    assert found(judge(build, "randomness", ranks=1, allow="unpicklable")) == {}


def test_a_loop_may_seed_its_own_epochs():
    def loop(env):
        loader = DataLoader(Rows(), 4, shuffle=True)
        for epoch in env.epochs():
            torch.manual_seed(env.seed + epoch)
            yield from loader

    assert found(judge(loop, "randomness", ranks=1, workers=0)) == {}


def test_the_attribute_that_cannot_be_pickled_is_named():
    report = judge(lambda env: sharded(Extra({"steps": [abs, lambda x: x]}.__contains__), env), ranks=1, workers=1)
    assert report.findings[0].message.startswith("dataset.extra.__self__['steps'][1] cannot be pickled")
