"""An unmodified random transform gives the same samples with any number of workers."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from repro_loader.reference import SeededDataset, SeededStream, ShardedStream


def augment(number):
    return number + random.random() + np.random.normal() + torch.rand(()).item()


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return augment(index)


def load(dataset, workers, epoch):
    dataset.set_epoch(epoch)
    return torch.cat(list(DataLoader(dataset, batch_size=4, num_workers=workers))).tolist()


def main():
    indexed = SeededDataset(Augmented(), seed=0)
    stream = SeededStream(ShardedStream(range(8), batch_size=4), augment, key=int, seed=0)
    for dataset in (indexed, stream):
        first = load(dataset, workers=0, epoch=0)
        same, fresh = load(dataset, workers=2, epoch=0) == first, load(dataset, workers=0, epoch=1) != first
        print(f"{type(dataset).__name__}: same with two workers: {same}; new draws in epoch 1: {fresh}")
    print(f"a repeat of index 3 draws differently: {indexed[3, 1] != indexed[3]}")


if __name__ == "__main__":
    main()
