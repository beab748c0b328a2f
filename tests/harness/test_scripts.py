"""`repro-loader run` on a training script that knows nothing of us."""

import json
from pathlib import Path

import pytest

from repro_loader.cli import main

SCRIPT = """\
import argparse, os
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

class Points(Dataset):
    def __len__(self):
        return 48
    def __getitem__(self, index):
        return torch.full((2,), float(index))

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--forget", default="")
    args = parser.parse_args()
    dist.init_process_group("nccl")
    if torch.cuda.is_available() and args.forget != "set_device":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    sampler = DistributedSampler(Points())
    train = DataLoader(Points(), 4, sampler=sampler, num_workers=8, pin_memory=True)
    validation = DataLoader(Points(), 8)
    print("a batch has the shape", next(iter(train)).shape)
    for epoch in range(50):
        if args.forget != "set_epoch":
            sampler.set_epoch(epoch)
        for batch in train:
            dist.all_reduce(batch.div_(48).sum())
        if dist.get_rank() == 0:
            sum(batch.sum() for batch in validation)
        dist.barrier()

if __name__ == "__main__":
    main()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)

    def run(*arguments, options=("--workers=0",)):
        status = main(["run", "--profile=quick", "--json=out.json", *options, "train.py", *arguments])
        return status, json.loads(Path("out.json").read_text())

    return run


def test_a_correct_script_passes_and_each_loader_is_checked(run):
    status, report = run(options=())
    assert (status, report["findings"]) == (0, [])
    loaders = [note for note in report["notes"] if note.startswith("Loader ")]
    assert len(loaders) == 2
    assert "not all ranks" in loaders[1]


@pytest.mark.parametrize(("forgotten", "name"), [("set_epoch", "repeated-epoch"), ("set_device", "wrong-pin-device")])
@pytest.mark.slow
def test_a_forgotten_call_shows_and_replays(run, forgotten, name):
    status, report = run("--forget", forgotten)
    (finding,) = report["findings"]
    assert (status, finding["name"]) == (1, name)
    assert "train.py:20" in finding["witness"][0]
    assert main(["replay", finding["replay"]]) == 1


def test_a_spawned_worker_finds_the_scripts_classes(run):
    Path("train.py").write_text(SCRIPT.replace("range(50)", "range(1)").replace("get_rank() == 0", "get_rank() < 0"))
    status, report = run(options=("--ranks=1", "--workers=1", "--start=fork,spawn", "--epochs=1"))
    assert status == 0
    assert {"name": "start-method-dependent", "status": "passed", "reason": ""} in report["checks"]


def test_a_failing_script_shows_its_output(run):
    status, report = run("--bogus")
    assert (status, report["findings"][0]["name"]) == (1, "crash")
    assert "unrecognized arguments: --bogus" in "\n".join(report["findings"][0]["witness"])
