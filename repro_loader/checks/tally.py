"""Count an epoch's repeats and gaps against the reference, and say which samples they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from repro_loader.checks.identity import Item, Ledger
from repro_loader.wording import listed

NAMES = ("shard-overlap", "missing-samples")
ANY_NOTE = "The smallest scenario repeats samples or takes a subset, so coverage was judged as `any`."
COUNTS_ALONE_NOTE = "No field of a sample is the same in every epoch, so only counts were compared; key= says more."

_EXAMPLES = 3
# A member of a mixture that is due fewer samples can be missed by chance, or fall into the tail.
SMALLEST_EXPECTED_SHARE = 10


def breach(policy: str, repeats: int, missing: int, ranks: int, tail: int, drop_last: bool) -> str | None:
    """Return the name of the finding, if `policy` does not allow an epoch. A tail is fewer samples than `tail`."""
    most_repeats = tail - 1 if policy in ("padded", "auto") else 0
    most_missing = tail - 1 if policy in ("dropped", "auto") else 0
    if policy == "auto" and missing:
        # Padding evens out the ranks, and `drop_last` may then cut something else.
        most_repeats = ranks - 1 if drop_last else 0
    if repeats > most_repeats:
        return "shard-overlap"
    return "missing-samples" if missing > most_missing else None


def is_by_design(breached: str | None, repeats: int, within_a_reader: bool) -> bool:
    """For the smallest scenario. Samples that only different readers have in common are a fault even there."""
    return bool(breached) and (within_a_reader or not repeats)


def tail_note(repeats: int) -> str:
    how = "end with a few repeated samples" if repeats else "drop a few samples at their end"
    return f'Some epochs {how}. For evaluation, pass coverage="exact".'


def copies_message(twins: Sequence[str]) -> str:
    return f"{twins[0].capitalize()} and {twins[1]} deliver the very same samples."


def idle_message(member: int) -> str:
    return f"Member {member} of the ConcatDataset never contributes a sample."


@dataclass
class Tally:
    ours: Ledger
    usual: Ledger
    size: int  # of all the data
    surplus: Counter[Hashable]
    repeats: int
    missing: int

    @classmethod
    def of(cls, ours: Ledger, usual: Ledger, size: int | None = None) -> Tally:
        expected = usual.counts() if ours.kind in ("content", "count") else Counter(set(usual.counts()))
        size = expected.total() if size is None else size
        surplus = +Counter({name: count - max(1, expected[name]) for name, count in ours.counts().items()})
        # What the reference dropped from its last batch may turn up here, and may equal another sample.
        unknown = usual.tail - 1 if usual.drop_last and (ours.kind == "count" or len(expected) < size) else 0
        repeats = max(0, surplus.total() - (unknown if ours.kind in ("content", "count") else 0))
        return cls(ours, usual, size, surplus, repeats, max(0, size - len(ours.items) + repeats))

    def breach(self, policy: str) -> str | None:
        return breach(policy, self.repeats, self.missing, self.ours.ranks, self.ours.tail, self.ours.drop_last)

    def repeat_witness(self) -> list[str]:
        if self.ours.kind == "count":
            shares = self.ours.by_reader().values()
            return [listed(f"{share[0].who.partition(' (')[0]} gave {len(share)}" for share in shares)]
        return holders(self.ours, self.ours.items, list(self.surplus))

    def gap_witness(self) -> list[str]:
        if self.ours.kind == "count":
            return self.repeat_witness()
        absent = self.usual.counts() - self.ours.counts()
        examples = {item.identity: item for item in self.usual.items if item.identity in absent}
        names = [self.usual.name(item) for item in examples.values()]
        if self.ours.kind == "index":
            seen = set(self.ours.counts())
            whole = all(name in range(self.size) for name in seen) and len(examples) < self.missing
            names = [str(name) for name in range(self.size) if name not in seen] if whole else sorted(names, key=int)
        return [f"never delivered: {listed(names, 8)}"] if names else []


def holders(ledger: Ledger, items: list[Item], names: list[Hashable]) -> list[str]:
    """Say who delivered the first few of `names`."""
    copies: dict[Hashable, list[Item]] = {name: [] for name in names[:_EXAMPLES]}
    for item in items:
        if item.identity in copies:
            copies[item.identity].append(item)
    return [
        f"sample {ledger.name(each[0])} came from {listed((item.who for item in each), 3)}" for each in copies.values()
    ]


def copies(ledger: Ledger) -> tuple[str, str] | None:
    """Return two readers that delivered the very same samples, if that cannot be chance."""
    seen: dict[tuple[Hashable, ...], str] = {}
    for share in ledger.by_reader().values():
        names = tuple(item.identity for item in share)
        if len(set(names)) >= (4 if ledger.kind in ("key", "index") else max(4, len(names) * 0.75)):
            who = share[0].who.partition(" (")[0] if ledger.workers else f"rank {share[0].rank}"
            if names in seen:
                return seen[names], who
            seen[names] = who
    return None
