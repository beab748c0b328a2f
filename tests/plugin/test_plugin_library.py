import random
import re
import shutil
from pathlib import Path

import pytest
import torch

from repro_loader import UsageError, testing

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "pytest"


@pytest.mark.slow
def test_examples_pass(pytester, monkeypatch, run):
    shutil.copytree(EXAMPLES, pytester.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*cache*"))
    monkeypatch.setenv("CI", "true")
    result = run("--repro-loader", "--repro-loader-profile=quick", "--strict-markers")
    assert result.status == 0
    assert not any(case.find("skipped") is not None for case in result.cases.values())
    assert "pipelines.py:build" in result.cases
    assert "allowed shard-overlap" in result.summary


def test_the_page_shows_only_examples_that_run():
    sources = [path.read_text() for path in EXAMPLES.iterdir() if path.is_file()]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / "pytest.md").read_text(), re.DOTALL)
    assert len(blocks) > 5
    assert [block for block in blocks if not any(block in source for source in sources)] == []


def test_numbered_samples():
    samples = list(testing.NumberedDataset(3, shape=(2, 2)))
    assert [sample["id"] for sample in samples] == [0, 1, 2]
    assert samples[2]["x"].tolist() == [[2, 2.25], [2.5, 2.75]]


def test_stream_knows_its_rank_under_spawn(repro):
    trace = repro.record(testing.NumberedStream(4), ranks=2, workers=1, start="spawn", epochs=1)
    assert [(each.rank, each.sample.shown["id"]) for each in trace.samples] == [(0, "0"), (0, "2"), (1, "1"), (1, "3")]


def test_delay_follows_seed_rank_and_key(monkeypatch):
    state, delay = random.getstate(), testing.SeededDelay(1)
    monkeypatch.setenv("RANK", "0")
    times = [delay(0), delay(1), testing.SeededDelay(2)(0)]
    assert delay(0) == times[0]
    monkeypatch.setenv("RANK", "1")
    assert len({*times, delay(0)}) == 4
    assert all(0.001 <= seconds <= 0.003 for seconds in times)
    assert random.getstate() == state


def test_simulation_ends_with_its_block():
    before = (torch.cuda.device_count(), torch.Tensor.pin_memory, torch.ones)
    for _ in range(2):
        with testing.SimulatedDevices(3) as devices:
            torch.ones(1).pin_memory()
            torch.cuda.set_device(2)
            assert torch.ones(1).pin_memory().is_pinned()
        assert devices.pins == [0, 2]
    assert (torch.cuda.device_count(), torch.Tensor.pin_memory, torch.ones) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: testing.NumberedDataset(-1), "size: expected a whole number"),
        (lambda: testing.NumberedStream(shape=[1.5]), "shape: expected a whole number"),
        (lambda: testing.SimulatedDevices(0), "count: expected a whole number"),
        (lambda: testing.SeededDelay(shortest=1), "shortest <= longest"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UsageError, match=message):
        make()
