"""The draws behind delivered batches, and which of them use the same random numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from repro_loader.checks.evidence import Evidence
from repro_loader.history.events import Draw, Fetch, RankDraws, reader_name
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger import chance

# Seeds are often drawn from a small range, so that up to this share of them may collide.
_COLLIDING_SEEDS = 0.25
# A fresh seed from such a range agrees with the same sample's last one no more often than this.
_CHANCE_OF_EQUAL_SEEDS = 0.01
_UNCHANGED = 0.9


class Use(NamedTuple):
    draw: Draw
    rank: int
    worker: int | None
    batch: int | None  # None outside a fetch
    position: int | None = None
    content: Hashable = ""

    @property
    def where(self) -> str:
        sample = "" if self.position is None else f", sample {self.position}"
        return f"{reader_name(self.rank, self.worker)} (batch {self.batch}{sample})"


def uses(evidence: Evidence, trace: Trace, epoch: int) -> list[Use]:
    return list(evidence.once(_uses, trace, epoch))


def _uses(trace: Trace, epoch: int) -> Iterator[Use]:
    for event in trace.of(RankDraws):
        if trace.epoch_of(event) == epoch and event.rank in trace.layout.first_ranks:
            yield from (Use(draw, event.rank, None, None) for draw in event.draws)
    for each in trace.data_passes(epoch):
        # A wrapper may deliver one fetch twice, which draws nothing more.
        for number, fetch in {id(fetch): (number, fetch) for number, fetch in enumerate(each.fetches)}.values():
            if fetch.draws:
                yield from _uses_in(fetch, each.rank, number)


def _uses_in(fetch: Fetch, rank: int, batch: int) -> Iterator[Use]:
    contents, indices = fetch.rows.contents().tolist(), fetch.rows.columns.get(INDEX)
    for draw in fetch.draws:
        if draw.step is None or draw.step >= len(contents) or not fetch.rows.has_contents:
            yield Use(draw, rank, fetch.worker, batch, content=fetch.digest)
        else:
            position = None if indices is None else int(indices[draw.step])
            yield Use(draw, rank, fetch.worker, batch, position, contents[draw.step])


def duplicates(found: list[Use]) -> dict[tuple[str, bool], tuple[Use, Use]]:
    """Return an example for each `(generator, whether only different ranks are involved)`."""
    by_start: dict[str, list[Use]] = defaultdict(list)
    fresh: dict[str, int] = defaultdict(int)
    for use in found:
        if use.batch is not None:
            by_start[use.draw.start].append(use)
            fresh[use.draw.generator] += use.draw.fresh
    pairs = defaultdict(list)
    for group in by_start.values():
        for number, later in enumerate(group):
            others = [use for use in group[:number] if _are_different_steps(use, later)]
            if others:
                earlier = min(others, key=lambda use: use.rank != later.rank)
                pairs[later.draw.generator, earlier.rank != later.rank].append((earlier, later))
    return {
        key: examples[0]
        for key, examples in pairs.items()
        if any(not later.draw.fresh for _, later in examples) or len(examples) >= _COLLIDING_SEEDS * fresh[key[0]]
    }


def _are_different_steps(one: Use, other: Use) -> bool:
    if (one.rank, one.batch, one.draw.step) == (other.rank, other.batch, other.draw.step):
        return False  # Two fields may share a draw on purpose, as an image and its mask do.
    same_reader = (one.rank, one.worker) == (other.rank, other.worker)
    if same_reader and one.draw.instance != other.draw.instance and not (one.draw.fresh and other.draw.fresh):
        return False  # The transforms of a chain may all have one seed, which `twin_generators` looks into.
    # A sample that is delivered again, with the seed that belongs to it, is the sampler's business.
    same_index = one.position is not None and (one.rank, one.position) == (other.rank, other.position)
    return not (one.draw.fresh and other.draw.fresh and (same_index or one.content == other.content))


def repeats(first: list[Use], second: list[Use]) -> dict[str, bool]:
    """Return the generators that give the same numbers in both epochs, and whether each is keyed by the sample."""
    found = {}
    for generator in dict.fromkeys(use.draw.generator for use in first):
        earlier, later = ([use for use in epoch if use.draw.generator == generator] for epoch in (first, second))
        if _same_for_each_sample(earlier, later):
            found[generator] = True
        elif later and _same_for_each_reader(earlier, later):
            found[generator] = False
    return found


def changes_with_the_epoch(first: list[Use], second: list[Use], generator: str) -> bool:
    """Tell whether most of the samples that both epochs have get other numbers. Two prefixes may have none."""
    before, after = (_starts_by_index(epoch, generator) for epoch in (first, second))
    both = before.keys() & after.keys()
    return 2 * sum(before[index].isdisjoint(after[index]) for index in both) > len(both)


def _starts_by_index(found: list[Use], generator: str) -> dict[int | None, set[str]]:
    starts = defaultdict(set)
    for use in found:
        if use.draw.generator == generator:
            starts[use.position].add(use.draw.start)
    return starts


def _same_for_each_sample(earlier: list[Use], later: list[Use]) -> bool:
    seeded = [[use for use in epoch if use.draw.fresh and use.batch is not None] for epoch in (earlier, later)]
    if 2 * len(seeded[0]) <= len(earlier):
        return False
    before, after = ({(use.position, use.content, use.draw.start) for use in epoch} for epoch in seeded)
    both = {entry[0] for entry in before} & {entry[0] for entry in after}
    before, after = ({entry for entry in epoch if entry[0] in both} for epoch in (before, after))
    same, compared = len(before & after), min(len(before), len(after))
    seeded_alike = len({entry[::2] for entry in before} & {entry[::2] for entry in after})
    if same < _UNCHANGED * seeded_alike:  # Something else augments the samples, so these draws make the data.
        return False
    return 2 * same > compared and chance.too_many(same, compared, _CHANCE_OF_EQUAL_SEEDS)


def _same_for_each_reader(earlier: list[Use], later: list[Use]) -> bool:
    readers: dict[tuple[int, int | None], tuple[list[Use], list[Use]]] = defaultdict(lambda: ([], []))
    for side, epoch in enumerate((earlier, later)):
        for use in epoch:
            readers[use.rank, use.worker][side].append(use)
    compared = []
    for before, after in readers.values():
        # From one start, other samples may draw other amounts, so only the starts of streams must agree.
        steps = enumerate(zip(before, after, strict=False))
        compared += [a.draw.start == b.draw.start for n, (a, b) in steps if n == 0 or a.draw.fresh or b.draw.fresh]
    per_sample = sum(use.draw.fresh and use.draw.step is not None for use in earlier) > len(readers)
    # Fixed seeds for each sample, under fresh noise from elsewhere, do not make the epoch repeat.
    refreshed = per_sample and any(
        a.position == b.position and a.content != b.content for a, b in zip(earlier, later, strict=False)
    )
    return bool(compared) and all(compared) and not refreshed
