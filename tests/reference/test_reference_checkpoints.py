"""States that pass through `StatefulDataLoader`, `Prefetcher` and `torch.distributed.checkpoint`."""

import copy
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from reference_helpers import FORK, PATIENCE, add_noise, in_process_group, refused, samples
from torch.utils.data import DataLoader

from repro_loader import reference as ref
from repro_loader.reference._loaders import dispatcher

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*(set_vital|will create|single process)")
LAYOUTS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}, {"batch_size": None}]


def stateful(size=7, **options):
    options = {"batch_size": 2, "collate_fn": lambda batch: batch if isinstance(batch, list) else [batch], **options}
    return StatefulDataLoader(range(size), sampler=ref.ElasticSampler(size), **options)


def epoch_of(loader, epoch):
    loader.sampler.set_epoch(epoch)
    return samples(loader)


def resumed_from(loader, **options):
    resumed = stateful(**options)
    resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
    return resumed


@pytest.mark.parametrize("options", [*LAYOUTS, {"drop_last": True, "num_workers": 1}])
def test_a_checkpoint_after_an_epoch_repeats_nothing_whichever_epoch_the_loop_names(options):
    first = stateful(**options)
    epoch_of(first, 1)
    at_the_same_epoch, at_the_next = resumed_from(first, **options), resumed_from(first, **options)
    assert epoch_of(at_the_same_epoch, 1) == []
    assert epoch_of(at_the_same_epoch, 2) == epoch_of(at_the_next, 2) == epoch_of(first, 2)


@pytest.mark.parametrize("options", LAYOUTS[:2])
def test_a_loop_without_set_epoch_goes_on_with_the_next_epoch_after_a_finished_one(options):
    first = stateful(**options)
    samples(first)
    assert samples(resumed_from(first, **options)) == samples(first) == epoch_of(stateful(), 1)


@pytest.mark.parametrize("options", LAYOUTS)
def test_a_resume_at_every_step_in_turn_gives_the_unbroken_epoch(options):
    loader, seen = stateful(**options), []
    loader.sampler.set_epoch(1)
    while (batch := next(iter(loader), None)) is not None:
        seen += batch
        assert len(loader.sampler) == 7
        loader = resumed_from(loader, **options)
    assert seen == epoch_of(stateful(), 1)


def test_an_epoch_that_was_left_early_is_not_taken_up_in_the_next():
    first = stateful()
    next(iter(first))
    assert epoch_of(resumed_from(first), 1) == epoch_of(first, 1)


def test_a_rollback_in_one_process_returns_to_the_saved_epoch():
    loader = stateful()
    head, state = next(iter(loader)), loader.state_dict()
    epoch_of(loader, 3)
    loader.load_state_dict(state)
    assert head + samples(loader) == epoch_of(stateful(), 0)


def test_a_loop_that_starts_before_the_saved_epoch_is_refused():
    first = stateful()
    epoch_of(first, 2)
    with pytest.raises(RuntimeError, match=r"Resume the loop with set_epoch\(2\)"):
        epoch_of(resumed_from(first), 0)
    sampler = ref.ElasticSampler(7)
    sampler.load_state_dict(first.sampler.state_dict())
    sampler.set_epoch(0)
    with pytest.raises(RuntimeError, match=r"Resume the loop with set_epoch\(2\)"):
        next(iter(sampler))


def test_a_pass_that_goes_on_after_set_epoch_keeps_its_epoch_and_its_count():
    sampler = ref.ElasticSampler(20_000)
    indices = iter(sampler)
    seen = [next(indices)]
    sampler.set_epoch(1)
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["position"]) == (1, 0)
    seen.append(next(indices))
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["position"]) == (0, 2)
    assert seen + list(indices) == list(ref.ElasticSampler(20_000)) != list(sampler)


def test_a_call_that_comes_after_the_workers_have_begun_is_refused():
    loader = DataLoader(range(8), sampler=ref.ElasticSampler(8), num_workers=1, collate_fn=list)
    state, batches = loader.sampler.state_dict(consumed=2), iter(loader)
    with pytest.raises(RuntimeError, match=r"set_epoch\(1\) comes too late"):
        loader.sampler.set_epoch(1)
    with pytest.raises(RuntimeError, match="load_state_dict comes too late"):
        loader.sampler.load_state_dict(state)
    assert samples(batches) == list(ref.ElasticSampler(8))


def test_a_state_that_counts_prefetched_batches_is_refused_and_one_between_epochs_is_not():
    loader = DataLoader(range(4), 2, sampler=ref.ElasticSampler(4), num_workers=1)
    batches = iter(loader)
    next(batches)
    with pytest.raises(RuntimeError, match="state_dict\\(consumed="):
        loader.sampler.state_dict()
    list(batches)
    assert loader.sampler.state_dict()["position"] == 4


def test_a_prefetched_state_that_is_taken_out_of_a_stateful_loader_is_refused_when_it_is_read():
    first, second = stateful(num_workers=1), stateful()
    next(iter(first))
    second.sampler.load_state_dict(first.sampler.state_dict())
    with pytest.raises(RuntimeError, match="prefetched and not trained on"):
        list(second)


def test_a_sampler_is_one_of_torchs_so_that_lightning_adds_none():
    sampler = pickle.loads(pickle.dumps(copy.deepcopy(ref.DistributedSampler(range(4), 2, 0))))
    assert isinstance(sampler, torch.utils.data.DistributedSampler)
    assert sampler.__class__ is type(sampler) is ref.DistributedSampler


def stream_loader(epoch, num_replicas=1, **options):
    stream = ref.SeededStream(ref.ShardedStream(range(8), num_replicas, 0), add_noise, key=int)
    stream.set_epoch(epoch)
    return StatefulDataLoader(stream, collate_fn=list, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_resumes_only_in_its_epoch_and_on_its_ranks(workers):
    first = stream_loader(1, num_workers=workers)
    batches = iter(first)
    next(batches)
    state = copy.deepcopy(first.state_dict())

    def resumed(*arguments):
        loader = stream_loader(*arguments, num_workers=workers)
        loader.load_state_dict(copy.deepcopy(state))
        return samples(loader)

    assert resumed(1) == samples(batches)
    with refused(ValueError, "epoch=1, but reading it again gives 0"):
        resumed(0)
    with refused(ValueError, "same number of ranks"):
        resumed(1, 2)


def test_a_streams_state_that_holds_only_a_count_of_batches_still_resumes():
    first, second = stream_loader(1), stream_loader(1)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    state["fetcher_state"]["dataset_iter_state"] = None
    second.load_state_dict(state)
    assert samples(second) == samples(batches)


def test_a_stateful_loader_counts_no_passes_since_it_would_not_save_them():
    loader = StatefulDataLoader(ref.SeededDataset(range(4)))
    assert len(list(loader)) == 4
    with pytest.raises(RuntimeError, match=r"would not save a count of passes\. Call its set_epoch"):
        list(loader)


def through_distributed_checkpoint(folder, rank):
    import torch.distributed.checkpoint as checkpoint

    def build(seed):
        return {
            "distributed": ref.DistributedSampler(range(21), seed=seed),
            "elastic": ref.ElasticSampler(21, seed=seed),
            "mixed": ref.MixedBatchDistributedSampler([range(9), range(12)], [0.5, 0.5], seed=seed),
        }

    saved, loaded, unread = build(2**70), build(5), {}
    for name, sampler in saved.items():
        sampler.set_epoch(2)
        unread[name] = iter(sampler)
        next(unread[name])
    checkpoint.save(saved, checkpoint_id=folder / "checkpoint")
    checkpoint.load(loaded, checkpoint_id=folder / "checkpoint")
    return [(list(loaded[name]), list(unread[name])) for name in saved]


def test_states_pass_through_a_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as checkpoint

    ranks = in_process_group(partial(through_distributed_checkpoint, tmp_path), 2, tmp_path)
    assert all(resumed == rest != [] for samplers in ranks for resumed, rest in samplers)
    alone = ref.ElasticSampler(21)
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load({"elastic": alone}, checkpoint_id=tmp_path / "checkpoint")
    assert sorted(alone) == sorted(set(ranks[0][1][1] + ranks[1][1][1][:-1]))


class Counter:
    """A loader whose state is one list, which it changes in place."""

    def __init__(self):
        self.position, self.far_ahead = [0], threading.Event()

    def __iter__(self):
        while self.position[0] < 6:
            self.position[0] += 1
            yield self.position[0]
            if self.position[0] == 3:
                self.far_ahead.set()

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


def test_the_prefetcher_saves_what_was_taken_and_not_what_was_read():
    prefetcher = ref.Prefetcher(Counter(), "cpu")
    batches = iter(prefetcher)
    assert [next(batches), next(batches)] == [1, 2]
    assert prefetcher.far_ahead.wait(PATIENCE)
    del batches
    state = prefetcher.state_dict()
    prefetcher.load_state_dict(state)
    assert (list(state), list(prefetcher), prefetcher.state_dict()) == ([2], [3, 4, 5, 6], [6])
    assert not hasattr(ref.Prefetcher([], "cpu"), "state_dict")


def test_a_state_that_cannot_be_taken_fails_only_when_it_is_asked_for():
    loader = Counter()
    loader.state_dict = partial(int, "no state")
    prefetcher = ref.Prefetcher(loader, "cpu")
    assert next(iter(prefetcher)) == 1
    with pytest.raises(ValueError, match="no state"):
        prefetcher.state_dict()


class BlocksOnce:
    def __init__(self):
        self.blocked, self.released = FORK.Event(), FORK.Event()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 1:
            self.blocked.set()
            assert self.released.wait(PATIENCE)
        return index


@pytest.mark.parametrize("wrap", [partial(ref.Prefetcher, device="cpu"), partial(ref.RunOnceLoader, batch_size=None)])
def test_a_new_pass_waits_for_a_read_that_an_abandoned_one_began(wrap, monkeypatch):
    monkeypatch.setattr(dispatcher, "_JOIN_SECONDS", 0)
    monkeypatch.setattr(dispatcher, "_SECONDS_TO_WARN", 0)
    dataset = BlocksOnce()
    # The read ends only once the new pass has said that it is waiting for it.
    monkeypatch.setattr(dispatcher, "warnings", SimpleNamespace(warn=lambda *_, **__: dataset.released.set()))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": FORK}
    loader = wrap(DataLoader(dataset, collate_fn=list, **options))
    loader.set_epoch(0)
    for _ in loader:
        assert dataset.blocked.wait(PATIENCE)
        break
    assert samples(loader) == list(range(6))
