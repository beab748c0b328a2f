"""The pipelines that the example tests check."""

from torch.utils.data import DataLoader, DistributedSampler

from repro_loader.testing import NumberedDataset, NumberedStream


def build(env):
    data = NumberedDataset(24)
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, batch_size=4, sampler=sampler, num_workers=env.num_workers, pin_memory=True)


def build_stream(env):
    return DataLoader(NumberedStream(24), batch_size=None, num_workers=env.num_workers)
