import itertools
import json
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference_helpers import global_states, in_process_group, samples
from torch.utils.data import ConcatDataset, DataLoader

from repro_loader.reference import DistributedSampler, ElasticSampler, MixedBatchDistributedSampler, sync_random_seed

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
sizes, rank_counts, seeds = st.integers(0, 80), st.integers(1, 12), st.integers(-(2**70), 2**70)
tails = st.sampled_from(["pad", "drop", "exact"])
plain_types = pytest.mark.parametrize("sampler_type", [DistributedSampler, ElasticSampler])
every_sampler = pytest.mark.parametrize(
    "make",
    [
        lambda **options: DistributedSampler(range(101), 2, 1, **options),
        lambda **options: ElasticSampler(101, 2, 1, **options),
        lambda **options: MixedBatchDistributedSampler([range(50), range(70)], [0.5, 0.5], 2, 1, **options),
    ],
    ids=["distributed", "elastic", "mixed"],
)


def interleaved(shares):
    return [index for step in itertools.zip_longest(*shares) for index in step if index is not None]


@plain_types
@quick
@given(size=sizes, ranks=rank_counts, seed=seeds, tail=tails, shuffle=st.booleans())
def test_ranks_deal_out_the_order_of_one_rank(sampler_type, size, ranks, seed, tail, shuffle):
    assume(tail != "drop" or size >= ranks)
    order = list(sampler_type(range(size), 1, 0, shuffle, seed))
    samplers = [sampler_type(range(size), ranks, rank, shuffle, seed, tail=tail) for rank in range(ranks)]
    total = {"pad": -(-size // ranks) * ranks, "drop": size // ranks * ranks, "exact": size}[tail]
    assert sorted(order) == list(range(size))
    assert interleaved(samplers) == list(itertools.islice(itertools.cycle(order), total))
    assert [len(sampler) for sampler in samplers] == [sum(1 for _ in sampler) for sampler in samplers]


@quick
@given(size=st.integers(1, 80), ranks=rank_counts)
def test_unshuffled_padding_is_torchs(size, ranks):
    for rank in range(ranks):
        expected = torch.utils.data.DistributedSampler(range(size), ranks, rank, shuffle=False)
        assert list(DistributedSampler(range(size), ranks, rank, shuffle=False)) == list(expected)


@pytest.mark.parametrize("power", range(21))
def test_order_is_a_bijection_around_each_small_power_of_two(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        assert np.array_equal(np.sort(np.fromiter(ElasticSampler(size, 1, 0, seed=power), np.int64)), np.arange(size))


@pytest.mark.parametrize("power", range(21, 63))
def test_both_ends_of_a_huge_order_are_distinct_and_in_range(power):
    for size in (2**power - 1, 2**power, 2**power + 1):
        sampler = ElasticSampler(size, 1, 0)
        indices = list(itertools.islice(sampler, 4000))
        sampler.load_state_dict(sampler.state_dict(consumed=size - 4000))
        indices += sampler
        assert len(set(indices)) == 8000
        assert 0 <= min(indices) < size // 100
        assert size - size // 100 < max(indices) < size


@pytest.mark.parametrize("size", [10, 5000])
def test_any_sample_is_equally_likely_to_come_first(size):
    firsts = Counter(next(iter(ElasticSampler(size, 1, 0, seed=seed))) * 10 // size for seed in range(1000))
    # Chi-squared with nine degrees of freedom exceeds 28 once in a thousand; the seeds are fixed.
    assert sum((firsts[tenth] - 100) ** 2 / 100 for tenth in range(10)) < 28


def test_neighbours_in_the_order_are_unrelated():
    order = np.array(list(ElasticSampler(100_000, 1, 0)))
    # The standard error of each correlation is 0.003.
    for lag in (1, 2, 8, 256, 512):
        assert abs(np.corrcoef(order[:-lag], order[lag:])[0, 1]) < 0.015
    assert abs(np.corrcoef(order, np.arange(order.size))[0, 1]) < 0.015


def test_orders_do_not_change_between_releases():
    # A stored position means nothing under another order, so changing these needs a new state format.
    assert list(ElasticSampler(8, 1, 0)) == [5, 3, 2, 1, 7, 4, 6, 0]
    assert list(itertools.islice(ElasticSampler(10**10, 1, 0), 3)) == [3281579572, 9549976306, 9105085495]


@every_sampler
def test_seed_and_epoch_are_mixed_not_added(make):
    orders = set()
    for seed, epoch in itertools.product(range(3), range(3)):
        sampler = make(seed=seed)
        sampler.set_epoch(epoch)
        orders.add(tuple(sampler))
    assert len(orders) == 9


@every_sampler
def test_global_generators_are_untouched(make):
    before = global_states()
    assert list(make())
    assert global_states() == before


@every_sampler
def test_a_pickled_sampler_keeps_its_position(make):
    sampler = make()
    sampler.load_state_dict(sampler.state_dict(consumed=7))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(make())[7:]


@every_sampler
def test_resume_with_prefetching_workers(make):
    def loader_at_epoch_3(seed):
        sampler = make(seed=seed)
        sampler.set_epoch(3)
        return DataLoader(range(200), 4, sampler=sampler, num_workers=2, collate_fn=list)

    unbroken, broken, resumed = loader_at_epoch_3(5), loader_at_epoch_3(5), loader_at_epoch_3(99)
    head = list(itertools.islice(broken, 3))
    state = json.loads(json.dumps(broken.sampler.state_dict(consumed=12)))
    with pytest.raises(RuntimeError, match="prefetched and not trained on"):
        broken.sampler.state_dict()
    resumed.sampler.load_state_dict(state)
    assert len(resumed) == len(unbroken) - 3
    assert head + list(resumed) == list(unbroken)
    assert len(resumed) == len(unbroken) - 3
    for loader in (unbroken, resumed):
        loader.sampler.set_epoch(4)
    assert len(resumed) == len(unbroken)
    assert samples(resumed) == samples(unbroken)


@every_sampler
def test_a_second_checkpoint_counts_from_the_resume(make):
    sampler = make()
    for consumed in (10, 5):
        iterator = iter(sampler)
        list(itertools.islice(iterator, consumed))
        state = sampler.state_dict()
        assert state == sampler.state_dict(consumed=consumed)
        sampler = make()
        sampler.load_state_dict(state)
    assert list(sampler) == list(make())[15:]


@every_sampler
def test_a_loaded_position_survives_set_epoch_and_a_peek_but_not_a_whole_pass(make):
    whole, sampler = list(make()), make()
    sampler.load_state_dict(sampler.state_dict(consumed=9))
    next(iter(sampler))
    sampler.set_epoch(0)
    assert list(sampler) == whole[9:]
    assert list(sampler) == whole


def test_the_default_position_counts_across_blocks():
    sampler = ElasticSampler(30_000, 1, 0)
    list(itertools.islice(sampler, 20_001))
    assert sampler.state_dict()["position"] == 20_001


@plain_types
@quick
@given(size=st.integers(12, 80), ranks=rank_counts, tail=tails, data=st.data())
def test_resume_anywhere_continues_the_unbroken_order(sampler_type, size, ranks, tail, data):
    rank = data.draw(st.integers(0, ranks - 1))
    saved, loaded = (sampler_type(range(size), ranks, rank, tail=tail) for _ in range(2))
    consumed = data.draw(st.integers(0, len(saved)))
    loaded.load_state_dict(saved.state_dict(consumed=consumed))
    assert list(loaded) == list(saved)[consumed:]


@quick
@given(size=sizes, rank_history=st.lists(rank_counts, min_size=2, max_size=4), data=st.data())
def test_elastic_resume_on_other_rank_counts_loses_and_repeats_nothing(size, rank_history, data):
    seen, state = [], None
    for number, ranks in enumerate(rank_history, 1):
        samplers = [ElasticSampler(size, ranks, rank, tail="exact") for rank in range(ranks)]
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        steps = len(samplers[0]) if number == len(rank_history) else data.draw(st.integers(0, len(samplers[0])))
        seen += interleaved(itertools.islice(sampler, steps) for sampler in samplers)
        state = samplers[0].state_dict(consumed=steps)
    assert seen == list(ElasticSampler(size, 1, 0))


def test_elastic_memory_does_not_depend_on_the_size():
    tracemalloc.start()
    try:
        sampler = ElasticSampler(10**10, 3, 1)
        sampler.load_state_dict(ElasticSampler(10**10, 8, 0).state_dict(consumed=10**9))
        next(iter(sampler))
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
    finally:
        tracemalloc.stop()
    assert len(sampler) == 666_666_667


@pytest.mark.parametrize(
    ("ratios", "ranks", "groups"),
    [
        ([0.25, 0.75], 8, (2, 6)),
        ([0.1] * 10, 10, (1,) * 10),
        ([0.75, 0.25], 2, (1, 1)),
        ([1 / 3] * 3, 8, (3, 3, 2)),
        ([0.29, 0.71], 100, (29, 71)),
        (np.float32([0.1, 0.2, 0.7]), 10, (1, 2, 7)),
    ],
)
def test_mixed_splits_ranks_by_ratio(ratios, ranks, groups):
    assert MixedBatchDistributedSampler([range(99)] * len(ratios), ratios, ranks, 0).group_sizes == groups


@quick
@given(
    members=st.lists(st.tuples(st.integers(24, 60), st.integers(1, 3)), min_size=1, max_size=4),
    spare=st.integers(0, 5),
    tail=st.sampled_from(["pad", "drop"]),
)
def test_mixed_groups_shard_their_own_dataset(members, spare, tail):
    weight = sum(share for _, share in members)
    ranks, ratios = weight + spare, [share / weight for _, share in members]
    data = ConcatDataset([[(number, i) for i in range(size)] for number, (size, _) in enumerate(members)])
    samplers = [MixedBatchDistributedSampler(data, ratios, ranks, rank, tail=tail) for rank in range(ranks)]
    groups = samplers[0].group_sizes
    assert sum(groups) == ranks
    assert all(abs(group - ratio * ranks) < 1 for group, ratio in zip(groups, ratios, strict=True))
    rounded = np.ceil if tail == "pad" else np.floor
    steps = min(rounded(size / group) for (size, _), group in zip(members, groups, strict=True))
    assert {len(sampler) for sampler in samplers} == {steps}
    remaining = iter(samplers)
    for number, group in enumerate(groups):
        got = [data[index] for sampler in itertools.islice(remaining, group) for index in sampler]
        assert {source for source, _ in got} == {number}
        assert len(set(got)) == min(steps * group, members[number][0])


def test_mixed_shuffles_equally_long_datasets_differently():
    first, second = (MixedBatchDistributedSampler([range(30)] * 2, [0.5, 0.5], 2, rank) for rank in range(2))
    assert [index + 30 for index in first] != list(second)


def seeds_and_shares(rank):
    torch.manual_seed(1000 + rank)
    before = global_states()
    upper_ranks = torch.distributed.new_group([1, 2])
    return {
        "drawn": sync_random_seed(),
        "given": sync_random_seed(2**80 + rank),
        "subgroup": sync_random_seed(rank, group=upper_ranks) if rank else None,
        "own seeds": list(DistributedSampler(range(30), seed=rank)),
        "no seed": list(DistributedSampler(range(30), seed=None)),
        "one rank alone": list(DistributedSampler(range(3), 1, 0)) if rank == 2 else None,
        "untouched": global_states() == before,
    }


def test_ranks_agree_on_the_first_ranks_seed(tmp_path):
    results = in_process_group(seeds_and_shares, 3, tmp_path)
    column = {name: [result[name] for result in results] for name in results[0]}
    assert column["drawn"] == [1000] * 3
    assert column["given"] == [2**80] * 3
    assert column["subgroup"] == [None, 1, 1]
    assert interleaved(column["own seeds"]) == list(DistributedSampler(range(30), 1, 0, seed=0))
    assert interleaved(column["no seed"]) == list(DistributedSampler(range(30), 1, 0, seed=1000))
    assert sorted(column["one rank alone"][2]) == [0, 1, 2]
    assert all(column["untouched"])


def test_without_a_process_group_ranks_come_from_torchruns_variables(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    assert list(DistributedSampler(range(8), shuffle=False)) == [3, 7]
    assert sync_random_seed(5) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "saved with format=2, but this sampler has format=1"),
        ({"size": 11}, "saved with size=11, but this sampler has size=10"),
        ({"num_replicas": 3}, "saved with num_replicas=3, but this sampler has num_replicas=2"),
        ({"sampler": "ElasticSampler"}, "saved with sampler='ElasticSampler'"),
        ({"position": 6, "epoch": 4}, "position must be at most 5"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    sampler = DistributedSampler(range(10), 2, 0)
    state = sampler.state_dict()
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict({**state, **change})
    assert sampler.state_dict() == state
