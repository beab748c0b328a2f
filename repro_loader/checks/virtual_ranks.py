"""Judge the index counts of virtual ranks by the rules that real ranks are judged by."""

from __future__ import annotations

from collections.abc import Iterator

from repro_loader.checks import id_counts
from repro_loader.checks.single_gpu import SINGLE_GPU
from repro_loader.checks.statements import Fact, Note, Passed, Statements, Unchecked, status
from repro_loader.checks.steps import length_message, uneven_message
from repro_loader.scenario.options import Options
from repro_loader.trace.events import IdCounts, VirtualFailure
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed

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
    epochs = trace.of(IdCounts)
    if not epochs:
        return
    yield from map(Passed, ("crash", "hang"))
    yield status("wrong-length", epochs[0].declared[0] is not None, "the sampler has no length")
    policy = id_counts.policy_for(options.coverage, epochs)
    first = epochs[0]
    asked = options.ranks or options.virtual_ranks
    single = not asked and first.usual_readers == 1 < len(first.steps) and first.smallest_share >= first.usual_delivered
    for name in ("shard-overlap", "missing-samples", "uneven-ranks"):
        yield Unchecked(name, SINGLE_GPU) if single else Passed(name)
    yield from id_counts.idle_members(epochs, [trace])
    for counts in epochs:
        yield from _steps(trace, counts, options)
        yield from () if single else id_counts.breaches(counts, policy, [trace])


def _steps(trace: Trace, counts: IdCounts, options: Options) -> Iterator[Fact]:
    if len(set(counts.steps)) > 1:
        ends = [f"rank {counts.steps.index(count)}: {count}" for count in (max(counts.steps), min(counts.steps))]
        message = uneven_message(counts.epoch)
        yield Fact(
            "uneven-ranks",
            message,
            [trace],
            [f"batches of {listed(ends)}"],
            "",
            "exact-coverage" * (options.coverage == "exact"),
        )
    for rank, (declared, steps) in enumerate(zip(counts.declared, counts.steps, strict=True)):
        if declared not in (None, steps):
            message = length_message(declared, rank, steps, counts.epoch)
            yield Fact("wrong-length", message, [trace])
            return
