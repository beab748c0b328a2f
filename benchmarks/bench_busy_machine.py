"""False alarms in 200 checks of correct pipelines, with every core kept busy and a time-out of only 5 s."""

from __future__ import annotations

import itertools
import multiprocessing
from importlib import import_module

from repro_loader import check
from repro_loader.checks.registry import FAMILY_OF
from repro_loader.settings.platform import usable_cores

CHECKS = 200


def spin() -> None:
    while multiprocessing.parent_process().is_alive():
        sum(range(10**6))


def main() -> None:
    for _ in range(usable_cores()):
        multiprocessing.Process(target=spin, daemon=True).start()
    alarms = runs = 0
    for seed, name in zip(range(CHECKS), itertools.cycle(FAMILY_OF)):
        example = import_module(f"repro_loader.examples.{name.replace('-', '_')}")
        options = {"profile": "standard" if seed % 10 == 0 else "quick", **getattr(example, "OPTIONS", {})}
        report = check(example.fixed, seed=seed, **{**options, "timeout": 5})
        alarms, runs = alarms + bool(report.findings), runs + len(report.traces)
        for finding in report.findings:
            print(f"{name}, seed {seed}: {finding}", flush=True)
    print(f"{CHECKS} checks, {runs} runs: {alarms} with an error or a warning (target 0)")


if __name__ == "__main__":
    main()
