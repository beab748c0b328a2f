"""Orders, draws and states that must never change. `released.json` holds what version 0.1.0 gave for them."""

import base64
import itertools
import operator
import pickle
from functools import partial

from reference_helpers import Noisy, NoisyStream, add_noise, draw, samples
from torch.utils.data import ConcatDataset, DataLoader, Subset

from repro_loader import reference as ref

SAMPLERS = {
    "distributed": partial(ref.DistributedSampler, range(23), 3, 1),
    "distributed, drop": partial(ref.DistributedSampler, range(23), 3, 2, tail="drop"),
    "distributed, exact": partial(ref.DistributedSampler, range(23), 3, 2, tail="exact"),
    "distributed, unshuffled": partial(ref.DistributedSampler, range(23), 3, 2, False),
    "elastic": partial(ref.ElasticSampler, 23, 2, 1),
    "elastic, huge": partial(ref.ElasticSampler, 10**10, 8, 5),
    "mixed": partial(ref.MixedBatchDistributedSampler, [range(9), range(40)], [0.25, 0.75], 4, 2),
}


def head(sampler):
    return list(itertools.islice(sampler, 12))


def sampler_record(make):
    sampler, orders = make(seed=7), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        orders.append(head(sampler))
    state = sampler.state_dict(consumed=3)
    return {"orders": orders, "state": state, **resumed_record(make, state)}


def resumed_record(make, state):
    sampler = make(seed=99)
    sampler.load_state_dict(state)
    return {"remaining": len(sampler), "rest": head(sampler), "second state": sampler.state_dict(consumed=2)}


class ReadsBatches(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class ReadsBatchesWithoutDrawing(ReadsBatches):
    def __getitem__(self, index):
        return index


def noisy_collate(batch):
    return [*batch, draw()]


def epochs(target, loader=None):
    results = []
    for epoch in (0, 5):
        target.set_epoch(epoch)
        results.append(samples(target if loader is None else loader))
    return results


def loaded(dataset, collate_fn=list, **options):
    return epochs(dataset, DataLoader(dataset, 2, collate_fn=collate_fn, **options))


def fixed(dataset, **options):
    return epochs(ref.FixedWorkerLoader(dataset, 2, seed=3, rank=1, collate_fn=list, **options))


def with_an_epoch_of_its_own():
    dataset = ref.SeededDataset(Noisy(4), seed=3)
    sampler = ref.DistributedSampler(dataset, 1, 0)
    dataset.set_epoch(100)
    sampler.set_epoch(1)
    return samples(DataLoader(dataset, 2, sampler=sampler, collate_fn=list))


def from_slots():
    generators, draws = ref.SlotGenerators(2, seed=3, rank=1), []
    generators.set_epoch(5)
    for task in range(4):
        with generators.use(task):
            draws.append(draw())
    return draws


def from_seed_worker():
    init = partial(ref.seed_worker, seed=3, rank=1, epoch=5)
    return samples(DataLoader(Noisy(4), num_workers=2, worker_init_fn=init, collate_fn=list))


def run_once(workers):
    stages = ref.shard, partial(map, add_noise)
    return epochs(ref.RunOnceLoader(range(4), *stages, seed=3, rank=1, num_workers=workers, collate_fn=list))


DRAWS = {
    "dataset": lambda: loaded(ref.SeededDataset(Noisy(4), seed=3)),
    "dataset, no set_epoch": lambda: [ref.SeededDataset(Noisy(4))[index] for index in (0, -1, (2, 1))],
    "dataset, own epoch": with_an_epoch_of_its_own,
    "dataset, batched reads": lambda: loaded(ref.SeededDataset(ReadsBatches(4), seed=3)),
    "dataset, subset": lambda: loaded(ref.SeededDataset(Subset(ReadsBatches(6), [5, 1, 2]), seed=3), num_workers=1),
    "dataset, random collate": lambda: loaded(
        ref.SeededDataset(ReadsBatchesWithoutDrawing(4), seed=3), noisy_collate, num_workers=1
    ),
    "dataset, parts": lambda: fixed(ConcatDataset([ref.SeededDataset(Noisy(2), seed=seed) for seed in (1, 2)])),
    "stream": lambda: loaded(ref.SeededStream(NoisyStream(2), seed=3, rank=1), num_workers=2),
    "stream, keyed": lambda: loaded(ref.SeededStream(range(4), add_noise, key=operator.index, seed=3)),
    "stream, whole": lambda: loaded(
        ref.ShardedStream(ref.SeededStream(NoisyStream(7), seed=3, sharded=False), 2, 1, batch_size=2), num_workers=2
    ),
    "fixed": lambda: fixed(Noisy(6), shuffle=True),
    "fixed, workers": lambda: fixed(Noisy(6), shuffle=True, num_workers=2),
    "fixed, persistent": lambda: fixed(Noisy(6), shuffle=True, num_workers=2, persistent_workers=True),
    "fixed, stream": lambda: fixed(NoisyStream(2), num_workers=2),
    "seed_worker": from_seed_worker,
    "slots": from_slots,
    "run once": partial(run_once, 0),
    "run once, workers": partial(run_once, 2),
}
RECORDS = [{"id": 1, "name": "a"}, None, b"raw"]


def stateful_loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(23), 2, sampler=SAMPLERS["elastic"](), num_workers=workers, collate_fn=list)


def loader_record(workers):
    loader = stateful_loader(workers)
    loader.sampler.set_epoch(2)
    batches = iter(loader)
    next(batches)
    return {"state": loader.state_dict(), "rest": samples(batches)}


def record():
    return {
        "samplers": {name: sampler_record(make) for name, make in SAMPLERS.items()},
        "draws": {name: run() for name, run in DRAWS.items()},
        "loaders": [loader_record(workers) for workers in range(2)],
        "packed list": base64.b64encode(pickle.dumps(ref.PackedList(RECORDS))).decode(),
    }
