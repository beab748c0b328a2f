"""What a library that takes 5 s to import adds to a check."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from repro_loader import check

from ._measure import PIPELINES

SECONDS = 5
SMALL_PIPELINE = """
from torch.utils.data import DataLoader, DistributedSampler

def build(env):
    return DataLoader(range(24), 4, sampler=DistributedSampler(range(24), seed=env.seed), num_workers=env.num_workers)
"""


def main() -> None:
    check(f"{PIPELINES}:correct")  # warms the servers
    with tempfile.TemporaryDirectory() as name:
        (libraries := Path(name, "site-packages")).mkdir()
        sys.path.append(str(libraries))
        for profile in ("quick", "standard"):
            reports = []
            for seconds in (0, SECONDS):
                module = f"{profile}_{seconds}"
                (libraries / f"library_{module}.py").write_text(f"import time\ntime.sleep({seconds})\n")
                Path(name, f"{module}.py").write_text(f"import library_{module}\n" + SMALL_PIPELINE)
                reports.append(check(f"{name}/{module}.py:build", profile=profile))
            added = reports[1].seconds - reports[0].seconds
            print(f"{profile:9}{len(reports[1].traces)} runs: {added:.1f} s more, or {added / SECONDS:.1f} imports")


if __name__ == "__main__":
    main()
