"""PyTorch Geometric's loaders, whose batches join graphs of many sizes."""

import torch
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader


def graph(number):
    nodes = torch.arange(3 + number % 5)
    return Data(
        x=nodes[:, None] + number / 100, edge_index=torch.stack([nodes, nodes.roll(1)]), y=torch.tensor([number % 3])
    )


def graph_batches(env, seed_step=0):
    graphs = list(map(graph, range(48)))
    sampler = DistributedSampler(graphs, env.world_size, env.rank, seed=env.seed + seed_step * env.rank)
    return DataLoader(graphs, batch_size=4, sampler=sampler, num_workers=env.num_workers)


def shuffled_per_rank(env):
    return graph_batches(env, seed_step=100)
