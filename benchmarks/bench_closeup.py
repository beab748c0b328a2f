"""What the one run that follows single samples through the code adds to the `standard` matrix."""

from __future__ import annotations

import statistics

from repro_loader import check
from repro_loader.settings.perturbations import FollowSamples

from ._measure import PIPELINES, against

ROUNDS = 5


def added_percent() -> float:
    """The run serves other experiments too, so this is an upper bound."""
    traces = check(f"{PIPELINES}:correct").traces
    own = sum(trace.seconds for trace in traces if trace.scenario.has(FollowSamples))
    assert own, "the matrix has no such run"
    return 100 * own / (sum(trace.seconds for trace in traces) - own)


def main() -> None:
    added_percent()  # The first run of all also pays for the imports.
    added = statistics.median(added_percent() for _ in range(ROUNDS))
    print(f"the closeup adds {added:.1f}% to the time of the other runs; {against(added, 10, '%')}")


if __name__ == "__main__":
    main()
