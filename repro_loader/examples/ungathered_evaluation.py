"""Each rank sums the error over its own share of the validation data, and reports that. This one is a script."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(gathers: bool) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, data = torch.nn.Linear(4, 1), TensorDataset(torch.randn(48, 4))
    val_loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    error = torch.zeros(1)
    with torch.no_grad():
        for (inputs,) in val_loader:
            error += model(inputs).square().sum()
    if gathers:
        dist.all_reduce(error)
    print(f"error {error.item():.3f}")


if __name__ == "__main__":
    main(gathers=sys.argv[1] == "fixed")
