"""Judge the coverage of an epoch that the harness cut short: an endless stream, or a prefix of a large one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from repro_loader.checks.identity import Item, Ledger
from repro_loader.checks.tally import holders
from repro_loader.wording import listed


def _until_repeat(items: list[Item]) -> list[Item]:
    seen: set[Hashable] = set()
    for number, item in enumerate(items):
        if item.identity in seen:
            return items[:number]
        seen.add(item.identity)
    return items


def pass_length(usual: Ledger) -> int | None:
    """Return how many samples the reference shows to be distinct, or None if it repeats some before it is through."""
    first = sum(len(_until_repeat(share)) for share in usual.by_reader().values())
    return len(usual.counts()) if first > len(usual.counts()) - usual.tail else None


def breach(ours: Ledger, usual: Ledger, length: int) -> tuple[str, str, list[str]] | None:
    """Return a finding's name, message and witness."""
    shares = list(ours.by_reader().values())
    if not shares:
        return None
    # In whole batches, each reader's part of the first pass; what lies beyond may be its second.
    fair = length // (ours.ranks * max(1, ours.workers)) // ours.batch * ours.batch
    window = [item for share in shares for item in _until_repeat(share)[:fair]]
    repeated = Counter(item.identity for item in window) - Counter({item.identity for item in window})
    # A stream's readers may have unequal shares, and a sample that is known only by content may have an equal.
    allowed = 0 if ours.kind == "index" else max(ours.batch * len(shares) - 1, len(window) // 10)
    if repeated.total() > min(allowed, len(window) // 2 - 1 if len(window) > 3 else allowed):
        message = f"Within the first pass, {repeated.total()} of {len(window)} deliveries repeat a sample."
        return "shard-overlap", message, holders(ours, window, list(repeated))
    cycled = length < len(usual.items) and all(len(_until_repeat(share)) < len(share) for share in shares)
    seen = ours.counts()
    absent = {item.identity: item for item in usual.items if item.identity not in seen}
    if cycled and length - len(seen) >= ours.tail:
        message = f"Every reader has begun again, and {len(absent)} of {length} samples have not been delivered."
        return "missing-samples", message, [f"never delivered: {listed(map(usual.name, absent.values()), 8)}"]
    return None
