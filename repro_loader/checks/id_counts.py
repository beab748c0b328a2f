"""Judge coverage from counts of ids, which is all that virtual ranks and long epochs leave."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from repro_loader.checks.statements import Fact
from repro_loader.checks.tally import SMALLEST_EXPECTED_SHARE, breach, copies_message, idle_message, is_by_design
from repro_loader.trace.events import IdCounts
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed


def policy_for(chosen: str, epochs: Sequence[IdCounts]) -> str:
    return "any" if chosen == "auto" and any(map(_is_irregular, epochs)) else chosen


def _is_irregular(counts: IdCounts) -> bool:
    """Tell whether the smallest scenario shows replacement or a subset."""
    tail = counts.usual_readers * counts.batch
    broken = breach("auto", counts.usual_repeats, counts.usual_missing, counts.usual_readers, tail, counts.drop_last)
    return is_by_design(broken, counts.usual_repeats, counts.usual_own_repeats) or counts.usual_new >= tail


def idle_members(epochs: Sequence[IdCounts], runs: list[Trace]) -> Iterator[Fact]:
    for number in epochs[0].idle_members:
        shares = [counts.idle_members.get(number) for counts in epochs]
        if None not in shares and sum(filter(None, shares)) >= SMALLEST_EXPECTED_SHARE:
            yield Fact("missing-samples", idle_message(int(number)), runs)


def breaches(counts: IdCounts, policy: str, runs: list[Trace], *, readable: bool = True) -> Iterator[Fact]:
    """Ids are not `readable` where they are digests."""
    if policy == "any":
        if counts.twins and not counts.same_multiset:
            yield Fact("shard-overlap", copies_message(counts.twins), runs)
        return
    tail = counts.readers * counts.batch
    if name := breach(policy, counts.repeats, counts.missing, len(counts.steps), tail, counts.drop_last):
        repeats = counted(counts.repeats, "repeat")
        message = f"Epoch {counts.epoch} has {repeats} and misses {counts.missing} of {counts.usual_size} samples."
        witness = [
            f"{f'sample {value}' if readable else 'one sample'} came from {listed(readers)}"
            for value, readers in counts.repeated.items()
        ]
        witness += [f"never delivered: {listed(counts.absent, 8)}"] * bool(counts.absent and readable)
        yield Fact(name, message, runs, list(dict.fromkeys(witness)))
