"""A run that is saved and restored must go on as the unbroken run does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from repro_loader.checks.compare import BATCH, SAMPLE, columns, comparable_epochs, id_column, pass_difference
from repro_loader.checks.determinism import is_repeatable
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import Ledger, unnamed_ledger
from repro_loader.checks.statements import Fact, Statements, status
from repro_loader.scenario.scenario import BETWEEN_EPOCHS, Scenario
from repro_loader.trace.events import EmptyPass, EpochStart, Fetch, RankDraws, ResumeAware
from repro_loader.trace.trace import Pass, Trace
from repro_loader.wording import counted, listed

_NAME = "resume-mismatch"


def can_resume(trace: Trace) -> bool:
    return bool(trace.of(ResumeAware) if trace.built.kind == "loop" else trace.built.state)


def judge(evidence: Evidence) -> Statements:
    pairs = list(evidence.pairs(resume=(), resume_on=None))
    for unbroken, resumed in pairs:
        fact = next(_mismatch(evidence, unbroken, resumed), None)
        if fact and is_repeatable(evidence, unbroken):
            if resumed.built.state == "library":
                fact.circumstance = "library-state"
            yield fact
    stateful = any(map(can_resume, evidence.plain))
    yield status(_NAME, pairs, "no resumed run ended" if stateful else "nothing has state_dict and load_state_dict")


def _when(scenario: Scenario) -> str:
    points = [
        f"after epoch {epoch}" if batch == BETWEEN_EPOCHS else f"after {counted(batch, 'batch')} of epoch {epoch}"
        for epoch, batch in scenario.resume
    ]
    ranks, workers = scenario.resume_on or (0, 0)
    moved = f" on {counted(ranks, 'rank')} and {counted(workers, 'worker')}" if ranks else ""
    return f"Resumed{moved} {' and '.join(points)}"


def _mismatch(evidence: Evidence, unbroken: Trace, resumed: Trace) -> Iterator[Fact]:
    runs, when, facts = [resumed, unbroken], _when(resumed.scenario), []
    for epoch in comparable_epochs(unbroken, resumed):
        ours, theirs = unbroken.epochs[epoch], resumed.epochs[epoch]
        witness: Sequence[str] = []
        if resumed.scenario.resume_on:
            ledger = unnamed_ledger(evidence, unbroken, epoch)
            # Each rank count has its own tail, and may deal the samples in its own order.
            tail = len(theirs) * (ledger.tail // ledger.ranks if isinstance(ledger, Ledger) else 1)
            replicas = resumed.scenario.ranks > len(evidence.passes(unbroken, epoch))
            damage = None if replicas or unbroken.truncated else _lost_or_repeated(ours, theirs, tail)
        else:
            differing = ((a, b) for a, b in zip(ours, theirs, strict=True) if pass_difference(a, b, "ab"))
            if (pair := next(differing, None)) is None:
                continue
            witness = pass_difference(*pair, ("unbroken", "resumed")) or []
            damage = _lost_or_repeated(pair[:1], pair[1:], 1) or _reordered(*pair)
            damage = damage or (None if _draws_much(unbroken) else "has other content")
            if damage is None:
                message = f"{when}, epoch {epoch} has the same samples with other random augmentation."
                facts.append(Fact(_NAME, message, runs, witness, circumstance="re-augmented"))
        if damage:
            yield Fact(_NAME, f"{when}, epoch {epoch} {damage}.", runs, witness)
    yield from facts
    if resumed.of(EmptyPass):
        message = f"{when}, the first pass over the loader gives nothing; only the next is the new epoch."
        yield Fact(_NAME, message, runs, circumstance="empty-pass")


def _draws_much(trace: Trace) -> bool:
    """Tell whether there are draws beyond the seed and the shuffle that begin each pass."""
    in_fetches = any(fetch.draws for fetch in trace.of(Fetch))
    return in_fetches or len(trace.of(RankDraws)) > 2 * len(trace.of(EpochStart))


def _lost_or_repeated(unbroken: Sequence[Pass], resumed: Sequence[Pass], tail: int) -> str | None:
    ours, theirs = columns(unbroken), columns(resumed)
    name = id_column(ours, theirs) or (SAMPLE if SAMPLE in ours else BATCH)
    expected, got = Counter(ours.get(name, [])), Counter(theirs.get(name, []))
    lost, extra = expected - got, got - expected
    if name in (SAMPLE, BATCH):  # new digests are the lost samples with other noise, as far as their number goes
        new = sum(count for value, count in extra.items() if value not in expected)
        lost, extra = (Counter(list(each.elements())[new:]) for each in (lost, extra))
    if any(each.truncated for each in (*unbroken, *resumed)):
        lost = Counter() if len(got) >= len(expected) else lost
        extra = Counter({value: count for value, count in extra.items() if value in expected})
    noun = "batch" if name == BATCH else "sample"
    parts = [
        f"{verb} {counted(values.total(), noun)}"
        + (f" ({listed(values, 4)})" if max(len(str(v)) for v in values) < 16 else "")
        for verb, values in (("loses", lost), ("repeats", extra))
        if values.total() >= tail
    ]
    return " and ".join(parts) or None


def _reordered(unbroken: Pass, resumed: Pass) -> str | None:
    ours, theirs = columns([unbroken]), columns([resumed])
    name = id_column(ours, theirs) or BATCH
    moved = any(a != b for a, b in zip(ours[name], theirs[name], strict=False))
    noise = name in (SAMPLE, BATCH) and set(ours[name]) != set(theirs[name])
    return "comes in another order" if moved and not noise else None
