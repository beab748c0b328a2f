"""A look at one batch before training shifts every epoch of a plain loader, and none of a FixedWorkerLoader."""

import torch
from torch.utils.data import DataLoader, Dataset

from repro_loader.reference import FixedWorkerLoader, seed_worker


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(())


def train(loader, peek):
    torch.manual_seed(0)
    if peek:
        next(iter(loader))
    batches = []
    for epoch in range(2):
        if isinstance(loader, FixedWorkerLoader):
            loader.set_epoch(epoch)
        batches += [batch.tolist() for batch in loader]
    return batches


def main():
    # seed_worker separates the ranks, but still starts from the seed that torch draws for each iteration.
    plain = DataLoader(Noise(), batch_size=2, shuffle=True, num_workers=2, worker_init_fn=seed_worker)
    fixed = FixedWorkerLoader(Noise(), batch_size=2, shuffle=True, num_workers=2, seed=0)
    for loader in (plain, fixed):
        print(f"{type(loader).__name__} is changed by a peek: {train(loader, peek=True) != train(loader, peek=False)}")


if __name__ == "__main__":
    main()
