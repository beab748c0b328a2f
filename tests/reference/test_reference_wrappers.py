"""What a wrapper keeps of the dataset or stream inside it, and what many of them cost."""

import copy
import itertools
import pickle
import resource
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from reference_helpers import Noisy, refused, samples
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

from repro_loader import reference as ref

MAP_WRAPPERS = [ref.SeededDataset, partial(ref.LockedDataset, lock=nullcontext())]
STREAM_WRAPPERS = [ref.SeededStream, ref.ShardedStream, partial(ref.LockedDataset, lock=nullcontext())]


class Table:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.calls.append(index)
        return index

    def __getitems__(self, indices):
        self.calls.append(indices)
        return list(indices)


@pytest.mark.parametrize("wrap", [*MAP_WRAPPERS, lambda table: MAP_WRAPPERS[0](MAP_WRAPPERS[1](table))])
def test_a_batch_is_read_in_one_call(wrap):
    table = Table()
    assert samples(DataLoader(wrap(Subset(table, range(6))), 3, collate_fn=list)) == list(range(6))
    assert table.calls == [[0, 1, 2], [3, 4, 5]]


class RarelyDraws(Table):
    def __getitem__(self, index):
        return np.random.random() if index == 4 else index

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_batch_that_draws_is_read_sample_by_sample():
    dataset = ref.SeededDataset(RarelyDraws())
    dataset.set_epoch(0)
    assert samples(DataLoader(dataset, 3, collate_fn=list)) == [dataset[index] for index in range(6)]


@pytest.mark.parametrize(("base", "arguments"), [(ref.SeededDataset, ()), (ref.LockedDataset, (nullcontext(),))])
def test_a_subclass_is_not_bypassed(base, arguments):
    class Negated(base):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert samples(DataLoader(Negated(Table(), *arguments), 3, collate_fn=list)) == [0, -1, -2, -3, -4, -5]


class Counts(Noisy):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


@pytest.mark.parametrize("wrap", MAP_WRAPPERS)
def test_a_datasets_state_is_saved_through_its_wrapper(wrap):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (stateful.StatefulDataLoader(wrap(Counts(4)), num_workers=1, collate_fn=list) for _ in range(2))
    next(iter(first))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert samples(second) == [2, 3, 4]
    assert not hasattr(wrap(Noisy()), "state_dict")


class StatefulStream(IterableDataset):
    def __init__(self, first=0):
        self.first = self.latest = first

    def __iter__(self):
        for self.latest in range(self.first, self.first + 4):  # noqa: B020
            yield self.latest

    def state_dict(self):
        return {"latest": self.latest}

    def load_state_dict(self, state):
        self.first = state["latest"] + 1


@pytest.mark.parametrize("wrap", STREAM_WRAPPERS)
def test_a_streams_own_state_must_come_out_the_same_when_it_is_read_again(wrap):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    first, same, other = (stateful.StatefulDataLoader(wrap(StatefulStream(n)), collate_fn=list) for n in (0, 0, 5))
    next(iter(first))
    same.load_state_dict(first.state_dict())
    assert samples(same) == [1, 2, 3]
    other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"with inner state=.*depend on set_epoch alone"):
        samples(other)


class SplitsItself(IterableDataset):
    def __init__(self, numbers, asks_for):
        self.numbers, self.asks_for = numbers, asks_for

    def __iter__(self):
        told = {name: getattr(get_worker_info(), name) for name in self.asks_for}
        return iter(self.numbers[told.get("id", 0) :: told["num_workers"]] if told else self.numbers)


def hugging_face_stream():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(num_shards=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SplitsItself(range(12), ["id", "num_workers"]),
        lambda: SplitsItself(range(12), ["num_workers", "id"]),
        lambda: ChainDataset([SplitsItself(range(5), []), SplitsItself(range(5, 12), ["id", "num_workers"])]),
        lambda: ref.ShardedStream(range(12)),
        lambda: ref.SeededStream(hugging_face_stream(), lambda row: row["id"]),
    ],
    ids=["id first", "count first", "late", "nested", "hugging face"],
)
def test_a_stream_that_splits_itself_over_workers_is_cut_once(make):
    loader = DataLoader(ref.ShardedStream(make(), 2, 1), num_workers=2, collate_fn=list, multiprocessing_context="fork")
    assert samples(loader) == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("wrap", [lambda stream: stream, partial(ref.SeededStream, sharded=False)])
def test_a_stream_that_is_split_over_ranks_already_is_refused(wrap):
    by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node(hugging_face_stream(), 0, 2)
    for split in (by_node, ref.ShardedStream(range(8), 2, 0)):
        with pytest.raises(ValueError, match="already been split over the ranks"):
            ref.ShardedStream(wrap(split), 2, 0)


class Shuffled:
    def __iter__(self):
        yield from torch.randperm(8).tolist()


@pytest.mark.parametrize(("replicas", "workers"), [(2, 0), (1, 2)])
def test_a_shuffle_that_differs_between_its_readers_is_refused(replicas, workers):
    def share(stream, rank):
        return samples(DataLoader(ref.ShardedStream(stream, replicas, rank), num_workers=workers, collate_fn=list))

    for rank in (None, 0):
        with refused(ValueError, "Pass sharded=False"):
            share(ref.SeededStream(Shuffled(), rank=rank), 0)
    for make in (partial(ref.SeededStream, Shuffled(), sharded=False), partial(ref.SeededStream, range(8))):
        assert sorted(number for rank in range(replicas) for number in share(make(), rank)) == list(range(8))


def test_round_robin_with_a_sharding_stage_is_refused():
    with pytest.raises(ValueError, match="Use policy=broadcast"):
        ref.RunOnceLoader(range(4), ref.shard, policy=ref.round_robin, num_workers=2)


@pytest.mark.parametrize("wrap", STREAM_WRAPPERS)
def test_an_open_file_is_not_shared_by_workers(wrap, tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    with open(tmp_path / "lines") as lines:
        for iterator in (lines, map(str.strip, lines)):
            with refused(ValueError, r"is an iterator \(\w+\). If it reads an open file"):
                list(DataLoader(wrap(iterator), num_workers=1, multiprocessing_context="fork"))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "view",
    [
        lambda table: table[3],
        lambda table: {"column": table[:, 5]},
        lambda table: table[3].as_subclass(Tagged),
        lambda table: table[3].requires_grad_(),
        lambda table: torch.nn.Parameter(table[3]),
    ],
)
def test_a_packed_view_carries_only_its_own_elements(view):
    record = view(torch.arange(2.0**16).view(256, 256))
    packed = ref.PackedList([record])
    assert len(pickle.dumps(packed)) < 4 * 256 + 2000
    torch.testing.assert_close(packed[0], record, rtol=0, atol=0)
    assert type(packed[0]) is type(record)
    assert getattr(packed[0], "requires_grad", None) == getattr(record, "requires_grad", None)


@contextmanager
def few_descriptors(spare):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_thousand_pieces_need_few_descriptors(start_method):
    with few_descriptors(200):
        slots = [ref.SlotGenerators(1) for _ in range(1000)]
        lists = [ref.PackedList([(number, bytes(20_000))]) for number in range(1000)]
        dataset = ConcatDataset([ref.LockedDataset(records, nullcontext()) for records in lists])
        loader = DataLoader(dataset, 250, num_workers=1, collate_fn=list, multiprocessing_context=start_method)
        assert [number for number, _ in samples(loader)] == list(range(len(slots)))


def hold_back(items):
    return (int(item[0]) for item in list(items))


@pytest.mark.parametrize(("workers", "buffer_size"), [(1, 2), (0, 600)])
def test_buffered_items_need_few_descriptors(workers, buffer_size):
    items = (np.full(2**13, number) for number in itertools.count())
    options = {"num_workers": workers, "buffer_size": buffer_size, "batch_size": 200, "collate_fn": list}
    with few_descriptors(350):
        assert samples(ref.RunOnceLoader(itertools.islice(items, 600), hold_back, **options)) == list(range(600))
