"""Train on batches that a background thread has already pinned and copied to this rank's device, if it has one."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from repro_loader.reference import DistributedSampler, Prefetcher


def main():
    inputs = torch.linspace(-1, 1, 64)
    dataset = TensorDataset(inputs, 3 * inputs)
    loader = DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset), num_workers=1)
    # With several GPUs, select this rank's device first.
    batches = Prefetcher(loader)
    slope = torch.zeros((), device=batches.device)
    for epoch in range(3):
        batches.set_epoch(epoch)
        for x, y in batches:
            slope -= ((slope * x - y) * x).mean()
    print(f"on {batches.device}, {len(batches)} batches an epoch, slope {slope.item():.2f}")


if __name__ == "__main__":
    main()
