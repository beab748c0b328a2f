"""How the epoch reaches the seeded pieces, and what they refuse."""

import pickle
import threading
from functools import partial

import pytest
import torch
from reference_helpers import Noisy, NoisyStream, add_noise, refused, samples
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
)

from repro_loader import reference as ref

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*(set_vital|will create|single process)")
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


class Holder:
    def __init__(self, dataset):
        self.base = dataset

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


CONTAINERS = {
    "bare": lambda dataset: dataset,
    "subset": lambda dataset: Subset(dataset, range(4)),
    "concat": lambda dataset: ConcatDataset([Subset(dataset, [0, 1]), Subset(dataset, [2, 3])]),
    "stack": lambda dataset: Holder(StackDataset(only=dataset)),
    "own class": Holder,
}


def set_by_hand(epoch, size=4):
    dataset = ref.SeededDataset(Noisy(size))
    dataset.set_epoch(epoch)
    return [dataset[index] for index in range(size)]


def unstacked(loader):
    return sorted(sample["only"] if isinstance(sample, dict) else sample for sample in samples(loader))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_sampler_leads_the_datasets_under_it(container):
    dataset = CONTAINERS[container](ref.SeededDataset(Noisy(4)))
    sampler = ref.DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_sampler=BatchSampler(sampler, 2, False), collate_fn=list, **WORKERS[2])
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert unstacked(loader) == set_by_hand(epoch)


def test_a_loaded_state_and_a_pickled_pair_lead_the_dataset_too():
    saved, dataset = ref.ElasticSampler(4), ref.SeededDataset(Noisy(4))
    saved.set_epoch(3)
    loader = pickle.loads(pickle.dumps(DataLoader(dataset, sampler=ref.ElasticSampler(dataset), collate_fn=list)))
    loader.sampler.load_state_dict(saved.state_dict())
    assert unstacked(loader) == set_by_hand(3)


def test_the_programs_own_epoch_wins_and_must_keep_up_with_the_loop():
    dataset = ref.SeededDataset(Noisy(4))
    loader = DataLoader(dataset, sampler=ref.DistributedSampler(dataset), collate_fn=list)
    for epoch in range(2):
        dataset.set_epoch(7 + epoch)
        loader.sampler.set_epoch(epoch)
        assert unstacked(loader) == set_by_hand(7 + epoch)
    loader.sampler.set_epoch(2)
    with pytest.raises(RuntimeError, match=r"still in epoch 8.* has reached epoch 2"):
        list(loader)


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("told", ["sampler", "dataset"])
def test_another_loader_does_not_move_the_epoch_of_a_pass(told, options):
    dataset = ref.SeededDataset(Noisy(16))
    training, evaluation = (
        DataLoader(dataset, sampler=ref.DistributedSampler(dataset, shuffle=False), collate_fn=list, **options)
        for _ in range(2)
    )
    for epoch in (3, 4):
        (training.sampler if told == "sampler" else dataset).set_epoch(epoch)
        batches = iter(training)
        seen = next(batches)
        (evaluation.sampler if told == "sampler" else dataset).set_epoch(0)
        assert samples(evaluation) == set_by_hand(0, 16)
        assert seen + samples(batches) == set_by_hand(epoch, 16)


def test_an_epoch_that_comes_after_the_workers_have_begun_is_refused():
    dataset = ref.SeededDataset(Noisy(4))
    batches = iter(DataLoader(dataset, num_workers=1, collate_fn=list))
    with pytest.raises(RuntimeError, match="comes too late"):
        dataset.set_epoch(1)
    assert samples(batches) == set_by_hand(0)


def test_torchs_sampler_names_the_epoch_and_a_look_before_training_repeats_nothing():
    dataset = ref.SeededDataset(Noisy(4))
    loader = DataLoader(dataset, sampler=torch.utils.data.DistributedSampler(dataset, 1, 0), collate_fn=list)
    seen = unstacked(loader)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        seen += unstacked(loader)
    assert len(set(seen)) == 16
    assert seen[-4:] == set_by_hand(2)


def test_ranks_that_must_agree_on_an_order_do_not_count_a_pass_that_was_left_early():
    loader = DataLoader(range(8), sampler=ref.DistributedSampler(range(8), 2, 0))
    assert list(loader) != list(loader)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="Call its set_epoch before every epoch"):
        list(loader)


class Endless(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        while True:
            yield from self.stream


def test_a_stream_that_is_read_again_within_a_pass_draws_afresh():
    loader = DataLoader(Endless(ref.SeededStream(NoisyStream(2))), 6, collate_fn=list)
    assert len(set(next(iter(loader)))) == 6


class BuildsItsStream(IterableDataset):
    def __iter__(self):
        return iter(ref.SeededStream(NoisyStream(2)))


@pytest.mark.parametrize("options", WORKERS)
def test_a_piece_that_is_built_in_the_pass_has_the_loaders_epoch(options):
    built = DataLoader(BuildsItsStream(), collate_fn=list, **options)
    told = DataLoader(ref.SeededStream(NoisyStream(2)), collate_fn=list)
    for epoch in range(2):
        told.dataset.set_epoch(epoch)
        assert samples(built) == samples(told)


def test_a_stream_that_is_built_again_within_a_pass_draws_afresh():
    loader = DataLoader(Endless(BuildsItsStream()), 6, collate_fn=list)
    assert len(set(next(iter(loader)))) == 6


def test_a_fixed_worker_loader_follows_its_sampler():
    told, following = (ref.FixedWorkerLoader(Noisy(4), shuffle=True, collate_fn=list) for _ in range(2))
    for epoch in (0, 1, 2, 0):
        told.set_epoch(epoch)
        following.sampler.set_epoch(epoch)
        assert list(following) == list(told)


FORGETFUL = {
    "dataset": lambda options: DataLoader(ref.SeededDataset(Noisy(4)), **options),
    "stream": lambda options: DataLoader(ref.SeededStream(NoisyStream(4)), **options),
    "fixed": lambda options: ref.FixedWorkerLoader(Noisy(4), shuffle=True, **options),
    "run once": lambda options: ref.RunOnceLoader(range(4), partial(map, add_noise), **options),
}


@pytest.mark.parametrize(
    ("name", "options"), [(name, options) for name in FORGETFUL for options in WORKERS[: 2 + (name != "run once")]]
)
def test_passes_are_counted_where_nothing_names_the_epoch(name, options):
    counted, told = (FORGETFUL[name]({**options, "collate_fn": list}) for _ in range(2))
    for epoch in range(3):
        (told if hasattr(told, "set_epoch") else told.dataset).set_epoch(epoch)
        assert list(counted) == list(told)


def test_a_new_loader_and_subset_in_each_epoch_draw_afresh():
    dataset = ref.SeededDataset(Noisy(4))
    seen = [samples(DataLoader(Subset(dataset, range(4)), collate_fn=list)) for _ in range(3)]
    assert len({sample for epoch in seen for sample in epoch}) == 12


def test_draws_that_are_meant_to_stay_do():
    dataset = ref.SeededDataset(Noisy(4))
    dataset.set_epoch(0)
    loader = DataLoader(dataset, collate_fn=list)
    assert samples(loader) == samples(loader)


def test_a_seeded_stream_that_a_stage_builds_gets_the_epoch():
    loader = ref.RunOnceLoader(range(3), partial(ref.SeededStream, transform=add_noise, key=int), collate_fn=list)
    stream = ref.SeededStream(range(3), add_noise, key=int)
    for epoch in range(2):
        loader.set_epoch(epoch)
        stream.set_epoch(epoch)
        assert samples(loader) == list(stream)


def twice(make):
    return [make(), make()]


@pytest.mark.parametrize("options", WORKERS[:2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ConcatDataset(twice(lambda: ref.SeededDataset(Noisy(2)))),
        lambda: Subset(ConcatDataset(twice(lambda: Holder(ref.SeededDataset(Noisy(2))))), [0, 2]),
        lambda: ConcatDataset([ref.SeededDataset(Noisy(2))] * 2),
        lambda: ChainDataset(twice(lambda: ref.SeededStream(NoisyStream(2)))),
    ],
)
def test_members_with_equal_seeds_are_refused(make, options):
    with refused(ValueError, r"members 0 and 1 of a .* both draw from seed=0"):
        list(DataLoader(make(), **options))


def test_an_image_and_its_mask_may_share_a_seed():
    image, mask = StackDataset(*twice(lambda: ref.SeededDataset(Noisy(2))))[1]
    assert image == mask


@pytest.mark.parametrize(
    "make",
    [
        lambda: ref.RunOnceLoader(ref.SeededStream(range(4))),
        lambda: ref.Prefetcher(DataLoader(ref.SeededDataset(range(4))), "cpu"),
        lambda: ref.Prefetcher(ref.FixedWorkerLoader(range(4)), "cpu"),
    ],
)
def test_seeding_in_a_background_thread_is_refused(make):
    with pytest.raises(RuntimeError, match="seed the global generators in the background thread 'repro-loader-"):
        list(make())


def test_training_in_a_thread_of_its_own_is_not_refused():
    seen = []
    thread = threading.Thread(target=lambda: seen.extend(set_by_hand(0)))
    thread.start()
    thread.join()
    assert seen == set_by_hand(0)
