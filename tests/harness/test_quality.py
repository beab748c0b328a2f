"""Faults that deliver every sample, in real runs. The rules' edges are in `tests/checks`."""

import contextlib
import functools
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness_parts import Rows, Stream, check_named, found, judge, sharded
from torch.utils.data import DataLoader, Subset

from repro_loader import CheckFailed, UsageError, assert_deterministic, fuzz
from repro_loader.checks.compare import batch_difference
from repro_loader.search.checking import investigate
from repro_loader.search.replaying import replay
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import FollowSamples
from repro_loader.settings.scenario import Scenario

CLOSEUP = Scenario(epochs=1).plus(FollowSamples())


class Made:
    """A dataset whose `__getitem__` calls `load(dataset, index)`."""

    def __init__(self, load, length=48):
        self.load, self.length, self.cache = load, length, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(self, index)


def closeup(load, name, family="quality", wrap=lambda data: data, **options):
    def build(env):
        return sharded(wrap(Made(load)), env, **options)

    report = investigate(build, Options(), [family], [CLOSEUP])
    return next((each for each in report.findings if each.name == name), None) or check_named(report, name).status


def picture(index):
    return torch.arange(4.0) + 10 * index


def decode(index):
    if index % 6 == 1:
        raise OSError(f"file {index} is damaged")
    return picture(index)


# Substitution


def recursion(data, index):
    try:
        return decode(index) + torch.rand(4)
    except OSError:
        return data[(index + 1) % 48]


def loop_over_another_variable(data, index):
    current = int(index)
    for _attempt in range(10):
        with contextlib.suppress(OSError):
            return decode(current) + torch.rand(4), current % 3
        current = np.random.randint(48)
    raise OSError("no file can be read")


def zeros(data, index):
    try:
        image = decode(index)
    except OSError:
        image = torch.zeros(4)
    return {"image": (image - torch.arange(4)) / 2, "id": index}


def nothing(data, index):
    with contextlib.suppress(OSError):
        return decode(index), index


def last_good_one(data, index):
    with contextlib.suppress(OSError):
        data.cache = decode(index)
    return data.cache if len(data.cache) else picture(-1), index


@pytest.mark.parametrize(
    ("load", "instead"),
    [
        (recursion, "sample "),
        (loop_over_another_variable, "sample "),
        (zeros, "the constant [0, -0.5, -1, -1.5] in field 'image'"),
        (nothing, "the constant None"),
        (last_good_one, "a copy of sample "),
    ],
)
def test_what_came_in_place_of_a_failed_read_is_named(load, instead):
    finding = closeup(load, "substituted-sample", collate_fn=list, wrap=lambda data: Subset(data, range(47, -1, -1)))
    assert finding.message.startswith("8 of 48 samples")
    assert "OSError: file " in finding.witness[0]
    assert finding.witness[1].endswith(f"test_quality.py:{decode.__code__.co_firstlineno + 2}")
    assert finding.witness[2].startswith(f"in its place came {instead}")


def retry(data, index):
    for attempt in range(3):
        with contextlib.suppress(OSError):
            return picture(index) if attempt else decode(index), index % 6
    raise OSError("no attempt succeeded")


def other_decoder(data, index):
    try:
        return decode(index), index % 6
    except OSError:
        return picture(index), index % 6


def two_captions_for_a_cached_picture(data, index):
    try:
        return data.cache[index // 2], index
    except KeyError:
        return data.cache.setdefault(index // 2, picture(index // 2)), index


def mosaic_with_retries(data, index):
    others = random.sample(range(48), 3) if random.random() < 0.3 else []
    return sum(retry(data, each)[0] for each in (index, *others))


@pytest.mark.parametrize("load", [retry, other_decoder, two_captions_for_a_cached_picture, mosaic_with_retries])
def test_a_swallowed_exception_alone_is_no_substitution(load):
    assert closeup(load, "substituted-sample") == "passed"


# Pairing


def flip(tensor, draw=lambda: torch.rand(())):
    return tensor.flip(0) if draw() < 0.5 else tensor


def seeded_twice(seeders, draw, data, index):
    seed, fields = np.random.randint(2**31), []
    for _ in range(2):
        for seeder in seeders(random, torch):
            seeder(seed)
        fields.append(flip(picture(index), partial(draw, data)))
    return fields


@pytest.mark.parametrize(
    ("seeders", "draw", "source"),
    [
        (lambda r, t: [r.seed], lambda data: torch.rand(()), "the global torch generator"),
        (lambda r, t: [r.seed, t.manual_seed], lambda data: data.own.random(), "a numpy.random.Generator"),
        (lambda r, t: [r.seed, t.manual_seed], lambda data: torch.rand(()), None),
        (lambda r, t: [r.seed], lambda data: random.random() + 0 * torch.rand(()), None),
    ],
)
def test_a_rewind_must_reach_the_generator_that_draws(seeders, draw, source):
    def with_a_generator(data):
        data.own = np.random.default_rng(0)
        return data

    said = closeup(partial(seeded_twice, seeders, draw), "unpaired-augmentation", wrap=with_a_generator)
    assert said.message.endswith(f"the draws come from {source}.") if source else said == "passed"


def twins(on_one_field, make, data, index):
    seed = int(torch.randint(2**31, ()))
    image = flip(picture(index), make(seed))
    return flip(image.view(2, 2), make(seed)) if on_one_field else (image, flip(-picture(index), make(seed)))


@pytest.mark.parametrize("on_one_field", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: random.Random(seed).random,
        lambda seed: partial(torch.rand, (), generator=torch.Generator().manual_seed(seed)),
    ],
    ids=["python", "torch"],
)
def test_twin_generators_may_pair_two_fields_but_not_shape_one(on_one_field, make):
    data = Made(partial(twins, on_one_field, make))
    report = judge(lambda env: sharded(data, env), "randomness", ranks=1, workers=0)
    assert found(report) == ({"duplicate-randomness": "warning"} if on_one_field else {})


# Caches


def augmented(data, index):
    return flip(picture(index))


def test_a_cache_that_the_build_fills_freezes_the_augmentation():
    def said(wrap):
        return closeup(augmented, "repeated-epoch", "randomness", wrap)

    assert "48 samples" in said(lambda data: [data[index] for index in range(48)]).witness[0]
    assert said(lambda data: [[data[index] for index in range(48)], data][1]) == "not-checked"
    assert said(lambda data: [data[0], data[1], Rows()][2]) == "not-checked"


def test_a_cache_that_the_first_epoch_fills_freezes_it_too():
    report = judge(lambda env: sharded(Made(functools.cache(augmented)), env), "randomness", ranks=1, workers=0)
    assert found(report) == {"repeated-epoch": "warning"}


def cached_without_the_chunk(data, index):
    return data.cache.setdefault(index // 2, picture(index))


def test_a_cache_whose_key_leaves_something_out_is_not_blamed_on_seeds():
    report = judge(lambda env: sharded(Made(cached_without_the_chunk), env), "determinism", ranks=1, start="fork")
    assert found(report) == {"worker-count-dependent": "warning"}
    assert "a cache whose key leaves something out" in report.findings[0].fix


# Datasets that shuffle themselves


class Reshuffling:
    def __init__(self, generator, seed):
        self.rows, self.generator, self.seed = np.arange(96.0).reshape(48, 2), generator, seed

    def set_epoch(self, epoch):
        self.generator(self.seed + epoch).shuffle(self.rows)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.rows[index].copy()


@pytest.mark.parametrize(
    ("generator", "by_rank", "findings"),
    [
        (np.random.default_rng, 0, {}),
        (np.random.default_rng, 100, {"shard-overlap": "error"}),
        (random.Random, 0, {"missing-samples": "warning"}),
    ],
)
def test_a_dataset_that_reshuffles_itself_is_judged_by_its_contents(generator, by_rank, findings):
    def build(env):
        return sharded(Reshuffling(generator, by_rank * env.rank), env, shuffle=False)

    report = judge(build, "coverage", workers=0)
    assert found(report) == findings
    assert findings or check_named(report, "shard-overlap").status == "passed"


# Replicas


def loaded_by_the_first(env, own_generator):
    for _ in env.epochs():
        generator = torch.Generator().manual_seed(0) if own_generator else None
        batches = [list(DataLoader(Rows(), 4, generator=generator)) if env.rank == 0 else None]
        dist.broadcast_object_list(batches)
        yield from batches[0]


@pytest.mark.parametrize("own_generator", [False, True])
def test_loading_on_one_rank_of_a_group_moves_its_global_generator(own_generator):
    report = judge(
        partial(loaded_by_the_first, own_generator=own_generator), "coverage", ranks=2, replicas=2, workers=0
    )
    assert found(report) == ({} if own_generator else {"replica-mismatch": "warning"})


# Rows and shuffles


def test_a_prefetcher_that_hands_on_the_last_labels_misaligns_its_batches():
    def build(env):
        labels = torch.zeros(4, dtype=torch.int64)
        for images, following in sharded(Made(lambda data, index: (picture(index), index % 7)), env):
            yield images, labels
            labels = following

    (finding,) = judge(build, "quality", ranks=1, workers=2, epochs=1, start="fork").findings
    assert (finding.name, "from other samples" in finding.message) == ("misaligned-batch", True)


@pytest.mark.parametrize("skips_empty_ones", [False, True])
def test_boxes_that_are_joined_end_to_end_must_carry_the_number_of_their_row(skips_empty_ones):
    def load(data, index):
        return picture(index), torch.rand(index % 3, 4) if index % 3 else None

    def collate(samples):
        images, boxes = zip(*samples, strict=True)
        boxes = [each for each in boxes if each is not None] if skips_empty_ones else boxes
        numbered = [F.pad(each, (1, 0), value=row) for row, each in enumerate(boxes) if each is not None]
        return torch.stack(images), torch.cat([*numbered, torch.empty(0, 5)])

    said = closeup(load, "misaligned-batch", collate_fn=collate)
    assert "field '1' of the samples comes in another order" in said.message if skips_empty_ones else said == "passed"


def test_workers_that_keep_their_shards_are_plotted_for_two_epochs():
    def build(env):
        for epoch in env.epochs():
            rng = random.Random(epoch)
            own = Stream(lambda worker, workers, rng=rng: rng.sample(range(worker, 48, workers), 48 // workers))
            yield from DataLoader(own, 4, num_workers=env.num_workers)

    report = judge(build, "quality", ranks=1, workers=(0, 4))
    assert found(report) == {"weak-shuffle": "warning"}
    assert report.findings[0].witness[0].startswith("100% of the samples stay with their worker for 6 epochs")
    assert report.to_html().count("against source order") == 2
    assert found(replay(report.findings[0].replay, [build])) == {"weak-shuffle": "warning"}


def test_the_closeup_leaves_the_batches_and_the_tracer_alone():
    def load(data, index):
        return loop_over_another_variable(data, index), seeded_twice(lambda r, t: [r.seed], lambda _: 0, data, index)

    def build(env):
        for batch in sharded(Made(load), env):
            yield batch, sys.gettrace() is None

    report = investigate(build, Options(), ["quality"], [CLOSEUP, CLOSEUP.without(FollowSamples)])
    assert [len(trace.passes[0].batches) for trace in report.traces] == [12, 12]
    assert not batch_difference(*report.traces)


# Invariants


def has_no_seven(batch):
    assert 7 not in batch["id"], "a seven\nis here"


def in_order(env):
    return sharded(Rows(), env, shuffle=False)


@pytest.mark.parametrize(
    ("invariant", "error"),
    [
        (has_no_seven, "AssertionError: a seven"),
        (f"{__file__}:has_no_seven", "AssertionError: a seven"),
        (lambda batch: batch["id"] != 7, "the function returned False"),
        (lambda batch: pytest.fail("no"), "Failed: no"),
    ],
)
def test_a_broken_invariant_gives_the_place_and_the_message(invariant, error):
    (finding,) = judge(in_order, ranks=1, workers=0, invariant=invariant).findings
    assert finding.witness[0].startswith("rank 0, epoch 0, batch ")
    assert (error in finding.witness[0], "test_quality.py:" in finding.location) == (True, True)


def test_an_invariant_is_called_under_any_assertion_and_in_a_replay():
    with pytest.raises(CheckFailed, match="epoch 0, batch 1: AssertionError") as failure:
        assert_deterministic(in_order, profile="quick", ranks=1, workers=0, invariant=has_no_seven)
    assert found(replay(failure.value.report.findings[0].replay, [in_order])) == {"broken-invariant": "error"}


def test_an_invariant_that_draws_leaves_the_batches_alone():
    traces = [
        investigate(lambda: Made(augmented), Options(invariant=invariant), [], [Scenario()]).traces[0]
        for invariant in (None, lambda batch: torch.rand(()) < 2)
    ]
    assert not batch_difference(*traces)


@pytest.mark.parametrize(
    ("invariant", "words"),
    [
        (lambda: None, "must take one batch"),
        (lambda batch: (yield), "runs none of its code"),
        (f"{__file__}:CLOSEUP", "expected a function"),
        (f"{__file__}:has_no_sven", "has_no_sven"),
    ],
)
def test_an_invariant_that_cannot_be_called_is_refused(invariant, words):
    with pytest.raises(UsageError, match=words):
        judge(in_order, ranks=1, workers=0, invariant=invariant)


@pytest.mark.slow
def test_fuzzing_shrinks_a_broken_invariant():
    from hypothesis import strategies

    def build(env, size=4):
        return sharded(Rows(size), env, shuffle=False)

    options = {"ranks": 1, "workers": 0, "examples": 60, "invariant": has_no_seven}
    (finding,) = fuzz(build, size=strategies.integers(1, 40), **options).findings
    assert (finding.name, finding.scenario.params) == ("broken-invariant", (("size", 8),))
