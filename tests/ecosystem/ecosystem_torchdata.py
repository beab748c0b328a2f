"""torchdata's StatefulDataLoader, which saves the state of the sampler and of each worker's dataset."""

import torch
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset, default_collate, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


def stateful_sampler(env):
    data = TensorDataset(torch.arange(48))
    sampler = StatefulDistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return StatefulDataLoader(data, batch_size=4, sampler=sampler, num_workers=env.num_workers)


class Lines(IterableDataset):
    def __init__(self, env):
        self.lines, self.position = range(env.rank, 48, env.world_size), 0

    def share(self):
        worker = get_worker_info()
        return self.lines[worker.id :: worker.num_workers] if worker else self.lines

    def __iter__(self):
        for line in self.share()[self.position :]:
            self.position += 1
            yield line
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class LinesCountedLate(Lines):
    """The state is taken while the generator is paused at `yield`, so it is one line behind."""

    def __iter__(self):
        for line in self.share()[self.position :]:
            yield line
            self.position += 1
        self.position = 0


def stateful_stream(env):
    return StatefulDataLoader(Lines(env), batch_size=4, num_workers=env.num_workers)


def position_counted_after_yield(env):
    return StatefulDataLoader(LinesCountedLate(env), batch_size=4, num_workers=env.num_workers)


def describe_line(index):
    return {"text": f"line {index}", "label": index % 5}


def node_graph(env, seed_step=0):
    sampler = DistributedSampler(range(48), env.world_size, env.rank, seed=env.seed + seed_step * env.rank)
    samples = nodes.ParallelMapper(nodes.SamplerWrapper(sampler), describe_line, num_workers=env.num_workers)
    return nodes.Loader(nodes.Prefetcher(nodes.Mapper(nodes.Batcher(samples, 4), default_collate), prefetch_factor=2))


def node_graph_shuffled_per_rank(env):
    return node_graph(env, seed_step=100)
