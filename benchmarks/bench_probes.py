"""What the probes add to a loader that takes 1 ms a sample, and how fast digests are."""

from __future__ import annotations

import functools
import multiprocessing
import statistics
from types import SimpleNamespace

import torch

from repro_loader import record
from repro_loader.history.events import EpochEnd, EpochStart
from repro_loader.history.values.digest import describe
from repro_loader.search.extents import extents_for
from repro_loader.settings.scenario import Scenario

from . import _pipelines
from ._measure import MB, against, interleave, timed

ROUNDS = 5


def bare(build, _: int) -> float:
    """Return the time of an epoch in a rank of the harness's kind, but with no probes."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_epoch, (build,))


def _epoch(build) -> float:
    torch.set_num_threads(1)
    loader = build(SimpleNamespace(rank=0, world_size=1, num_workers=0, seed=0))
    return timed(lambda: all(batch is not None for batch in loader))


def probed(build, scenario: Scenario) -> float:
    trace = record(build, scenario=scenario)
    return (trace.of(EpochEnd)[0].time - trace.of(EpochStart)[0].time) / 1e9


def overhead(name: str, build) -> None:
    """The whole epoch is read, in as much detail as a check with a large `max_batches` would choose."""
    extent = extents_for(record(build, epochs=1), 10**6, 0).brief
    scenario = Scenario(epochs=1, extent=extent)
    times = interleave({"bare": lambda n: bare(build, n), "probed": lambda _: probed(build, scenario)}, ROUNDS)
    cost = 100 * (statistics.median(ours / plain for plain, ours in zip(*times.values(), strict=True)) - 1)
    print(f"{name:34}{statistics.median(times['bare']):5.2f} s bare, probes {cost:+.1f}%; {against(cost, 5, '%')}")


def digest_speed() -> None:
    torch.set_num_threads(1)
    batch, copy = torch.rand(64, 3, 224, 224), torch.zeros(64, 3, 224, 224)
    sides = {"copy": lambda _: timed(lambda: copy.copy_(batch)), "digest": lambda _: timed(lambda: describe(batch))}
    speeds = {name: batch.nbytes / 1024 / MB / statistics.median(each) for name, each in interleave(sides, 41).items()}
    print(f"64x3x224x224 floats: digest {speeds['digest']:.1f} GB/s, copy {speeds['copy']:.1f} GB/s")


def main() -> None:
    overhead("2,048 small samples", functools.partial(_pipelines.millisecond, length=2048, shape=(16,)))
    overhead("8,192 small samples", functools.partial(_pipelines.millisecond, length=8192, shape=(16,)))
    overhead(
        "8,192 samples of 3x224x224 floats", functools.partial(_pipelines.millisecond, length=8192, shape=(3, 224, 224))
    )
    digest_speed()


if __name__ == "__main__":
    main()
