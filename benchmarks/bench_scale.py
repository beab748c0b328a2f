"""Time and the harness's own memory as the data grows, and a dataset of ImageNet's size. Linux only."""

from __future__ import annotations

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from repro_loader import check

from ._measure import against

CASES = [
    *((f"{length:,} indices", "indexed", {"length": length}, {}) for length in (10**5, 10**6)),
    *(
        (
            f"a stream of {length:,}, read whole",
            "streamed",
            {"length": length},
            {"profile": "quick", "max_batches": 10**6},
        )
        for length in (10**5, 10**6)
    ),
    ("1,281,167 photos", "photos", {}, {}),
]


def measure(function: str, arguments: dict, options: dict) -> tuple[float, float, str]:
    """Runs in a fresh process, so that the peak of memory is this check's."""
    with tempfile.TemporaryDirectory() as folder:
        source = f"from benchmarks._pipelines import {function}\nbuild = lambda env: {function}(env, **{arguments})\n"
        Path(folder, "sized.py").write_text(source)
        report = check(f"{folder}/sized.py:build", **options)
    coverage = next(each.status for each in report.checks if each.name == "missing-samples")
    verdict = f"{len(report.traces)} runs, findings {[each.name for each in report.findings]}, coverage {coverage}"
    return report.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, verdict


def main() -> None:
    for name, *case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak, verdict = pool.submit(measure, *case).result()
        print(f"{name:36}{seconds:5.1f} s, {peak:3.0f} MB ({against(peak, 300)}); {verdict}", flush=True)


if __name__ == "__main__":
    main()
