"""MONAI's random transforms, which own their generators. Only MONAI's DataLoader reseeds them in each worker."""

import torch
from monai.data import DataLoader, Dataset, DistributedSampler
from monai.transforms import Compose, RandFlipd, RandGaussianNoised
from monai.utils import set_determinism


def loader(env, loader_class):
    set_determinism(env.seed + env.rank)
    scans = [{"image": torch.arange(16.0).view(1, 4, 4) + 16 * index} for index in range(24)]
    transform = Compose([RandFlipd("image", prob=0.5), RandGaussianNoised("image", prob=1.0)])
    data = Dataset(scans, transform)
    sampler = DistributedSampler(data, num_replicas=env.world_size, rank=env.rank, seed=env.seed)
    return loader_class(data, batch_size=2, sampler=sampler, num_workers=env.num_workers)


def monai_loader(env):
    return loader(env, DataLoader)


def torch_loader(env):
    return loader(env, torch.utils.data.DataLoader)
