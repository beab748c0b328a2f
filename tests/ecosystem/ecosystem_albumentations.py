"""albumentations, whose `Compose` owns its generators and ignores the global seeds."""

import os
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network for the latest version

import albumentations as A


class Photos(Dataset):
    def __init__(self, seed):
        steps = [A.RandomCrop(8, 8), A.HorizontalFlip(), A.RandomBrightnessContrast(p=1)]
        self.transform = A.Compose(steps, seed=seed)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        image = (np.arange(16 * 16 * 3).reshape(16, 16, 3) + index).astype(np.uint8)
        return self.transform(image=image)["image"], index


def reseed_transform(rank, worker_id):
    worker = get_worker_info()
    worker.dataset.transform.set_random_seed(hash((worker.seed, rank)) % 2**32)


def loader(env, worker_init_fn):
    data = Photos(env.seed + env.rank)
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, batch_size=2, sampler=sampler, num_workers=env.num_workers, worker_init_fn=worker_init_fn)


def reseeded_in_each_worker(env):
    return loader(env, partial(reseed_transform, env.rank))


def seeded_once(env):
    return loader(env, None)
