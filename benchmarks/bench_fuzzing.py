"""How fast real and virtual ranks get through examples, and a sampler at the scale of a cluster."""

from __future__ import annotations

import re

from repro_loader import check, fuzz

from ._measure import PIPELINES


def main() -> None:
    check(f"{PIPELINES}:correct", profile="quick")  # warms the server
    real = fuzz(f"{PIPELINES}:correct", seconds=15)
    runs = int(re.findall(r"\d+", real.notes[0])[1])
    print(f"real ranks     {runs / real.seconds:.1f} runs a second (target at least 3); {real.notes[0]}")
    virtual = fuzz(f"{PIPELINES}:small_strided", examples=1000)
    tried = int(re.findall(r"\d+", virtual.notes[0])[0])
    print(f"virtual ranks  {60 * tried / virtual.seconds:.0f} examples a minute")
    cluster = check(f"{PIPELINES}:strided", virtual_ranks=4096)
    print(f"4,096 ranks x 10^7 samples, 2 epochs: {cluster.seconds:.1f} s, {'ok' if cluster.ok else 'FAILED'}")


if __name__ == "__main__":
    main()
