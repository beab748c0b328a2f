"""Judge the index counts of virtual ranks by the rules that real ranks are judged by."""

from __future__ import annotations

from collections.abc import Iterator

from repro_loader.checks.coverage import SINGLE_GPU, SMALLEST_EXPECTED_SHARE
from repro_loader.checks.statements import Fact, Note, Passed, Statements, Unchecked, listed, status
from repro_loader.checks.steps import length_message, uneven_message
from repro_loader.checks.tally import breach
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import counted
from repro_loader.trace.events import IndexTally, VirtualFailure
from repro_loader.trace.trace import Trace

NAMES = ("crash", "hang", "shard-overlap", "missing-samples", "uneven-ranks", "wrong-length")


def judge(trace: Trace, options: Options) -> Statements:
    """`trace` holds the events of one virtual scenario."""
    for failure in trace.of(VirtualFailure):
        if failure.skipped:
            yield Note(f"Not run with {counted(trace.scenario.ranks, 'rank')}: {failure.error}")
        else:
            yield Fact(
                "crash", f"The pipeline failed: {failure.error}", [trace], failure.traceback.splitlines(), failure.site
            )
    tallies = trace.of(IndexTally)
    if not tallies:
        return
    yield from map(Passed, ("crash", "hang"))
    yield status("wrong-length", tallies[0].declared[0] is not None, "the sampler has no length")
    policy = "any" if options.coverage == "auto" and any(map(_irregular, tallies)) else options.coverage
    first = tallies[0]
    asked = options.ranks or options.virtual_ranks
    single = not asked and first.usual_ranks == 1 < len(first.steps) and first.smallest_share >= first.usual_delivered
    for name in ("shard-overlap", "missing-samples", "uneven-ranks"):
        yield Unchecked(name, SINGLE_GPU) if single else Passed(name)
    for number in first.idle_members:
        shares = [tally.idle_members.get(number) for tally in tallies]
        if None not in shares and sum(filter(None, shares)) >= SMALLEST_EXPECTED_SHARE:
            yield Fact("missing-samples", f"Member {number} of the ConcatDataset never contributes a sample.", [trace])
    for tally in tallies:
        yield from _steps(trace, tally, options)
        yield from () if single else _coverage(trace, tally, policy)


def _irregular(tally: IndexTally) -> bool:
    """Tell whether the reference shows replacement or a subset."""
    repeats, missing = tally.usual_delivered - tally.usual_distinct, max(0, tally.usual_size - tally.usual_distinct)
    broken = breach("auto", repeats, missing, tally.usual_ranks, tally.usual_ranks * tally.batch, tally.drop_last)
    return (
        bool(broken and (tally.usual_own_repeats or not repeats)) or tally.usual_new >= tally.usual_ranks * tally.batch
    )


def _steps(trace: Trace, tally: IndexTally, options: Options) -> Iterator[Fact]:
    if len(set(tally.steps)) > 1:
        ends = [f"rank {tally.steps.index(count)}: {count}" for count in (max(tally.steps), min(tally.steps))]
        message = uneven_message(tally.epoch)
        yield Fact(
            "uneven-ranks", message, [trace], [listed(ends)], "", "exact-coverage" * (options.coverage == "exact")
        )
    for rank, (declared, steps) in enumerate(zip(tally.declared, tally.steps, strict=True)):
        if declared not in (None, steps):
            message = length_message(declared, rank, steps, tally.epoch)
            yield Fact("wrong-length", message, [trace])
            return


def _coverage(trace: Trace, tally: IndexTally, policy: str) -> Iterator[Fact]:
    ranks = len(tally.steps)
    if policy == "any":
        if tally.twins and not tally.same_multiset:
            yield Fact("shard-overlap", "Ranks {} and {} deliver the very same samples.".format(*tally.twins), [trace])
        return
    repeats, missing = tally.delivered - tally.distinct, max(0, tally.usual_size - tally.distinct)
    if name := breach(policy, repeats, missing, ranks, ranks * tally.batch, tally.drop_last):
        message = (
            f"Epoch {tally.epoch} has {counted(repeats, 'repeat')} and misses {missing} of {tally.usual_size} samples."
        )
        witness = [f"sample {value} came from rank {listed(holders)}" for value, *holders in tally.repeated]
        yield Fact(
            name, message, [trace], witness + [f"never delivered: {listed(tally.absent, 8)}"] * bool(tally.absent)
        )
