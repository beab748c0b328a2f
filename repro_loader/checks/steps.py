"""Ranks must take equally many steps, replicas the very same ones, and `len` must count them."""

from __future__ import annotations

from collections.abc import Iterator

from repro_loader.checks.compare import pass_difference
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.identity import loaders_in
from repro_loader.checks.single_gpu import SINGLE_GPU, ignores_ranks
from repro_loader.checks.statements import Fact, Statements, status
from repro_loader.trace.events import Hang, LoaderEnd
from repro_loader.trace.trace import Pass, Trace
from repro_loader.wording import counted, listed


def judge(evidence: Evidence) -> Statements:
    single = ignores_ranks(evidence)
    for find in (_replica_mismatch, _wrong_length, *([] if single else [_uneven])):
        shapes: dict[tuple[object, ...], Fact] = {}
        for trace in evidence.plain:
            if fact := next(find(evidence, trace), None):
                shape = (trace.scenario.readers, trace.scenario.seeding, fact.circumstance)
                shapes.setdefault(shape, fact).also.append(trace)
        for fact in shapes.values():
            yield evidence.under_other_seeding(fact, lambda twin: not any(find(evidence, twin)))  # noqa: B023
    for trace, _ in evidence.events(Hang, evidence.traces):  # the rank with more batches waits in a collective
        yield from _uneven(evidence, trace)
    passes = [
        (trace, each) for trace in evidence.plain for passes in trace.epochs for each in passes if _is_whole(each)
    ]
    several = any(trace.scenario.ranks > 1 for trace, _ in passes)
    yield status(
        "uneven-ranks", several and not single, SINGLE_GPU if single else "no whole epoch ran on several ranks"
    )
    grouped = any(len(set(trace.groups)) < trace.scenario.ranks for trace in evidence.plain)
    yield status("replica-mismatch", grouped, "no replicas= were declared")
    sized = any(each.declared is not None for _, each in passes) or any(evidence.events(LoaderEnd))
    yield status("wrong-length", sized, "the pipeline has no length" if passes else "no whole epoch ran")


def uneven_message(epoch: int) -> str:
    return f"Ranks get different numbers of batches in epoch {epoch}, which would hang a training collective."


def length_message(declared: int | None, rank: int, batches: int, epoch: int) -> str:
    return f"len() says {declared}, but rank {rank} gets {counted(batches, 'batch')} in epoch {epoch}."


def _is_whole(each: Pass) -> bool:
    return each.steps is not None


def _steps(each: Pass) -> int:
    return len(each.batches) + len(each.skimmed) if each.steps is None else each.steps


def _uneven(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    for epoch, passes in enumerate(trace.epochs):
        most = max(map(_steps, passes))
        if any(_is_whole(each) and _steps(each) < most for each in passes):
            shares = (f"rank {each.rank}: {_steps(each)}{'' if _is_whole(each) else ' or more'}" for each in passes)
            exact = "exact-coverage" if evidence.options.coverage == "exact" else ""
            yield Fact(
                "uneven-ranks", uneven_message(epoch), [trace], [f"batches of {listed(shares, 8)}"], circumstance=exact
            )


def _replica_mismatch(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    groups = trace.groups
    for passes in trace.epochs[: 1 if trace.truncated else None]:
        for each in passes:
            first = passes[groups.index(groups[each.rank])]
            if witness := pass_difference(first, each, (f"rank {first.rank}", f"rank {each.rank}")):
                message = f"Ranks {first.rank} and {each.rank} form one model-parallel group but get different batches."
                yield Fact("replica-mismatch", message, [trace], witness)


def _wrong_length(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    ends = [(end.rank, trace.epoch_of(end), end.declared, end.batches) for end in trace.of(LoaderEnd)]
    for each in (each for passes in trace.epochs for each in passes):
        if each.declared is not None and _is_whole(each):
            ends.append((each.rank, each.epoch, each.declared, _steps(each)))
    facts = []
    for rank, epoch, declared, batches in (end for end in ends if end[2] != end[3]):
        streams = [loader for loader in loaders_in(trace, epoch) if loader.stream and (loader.batch_size or 1) > 1]
        extra = declared - batches if streams and streams[0].drop_last else batches - declared
        partial = bool(streams) and 0 < extra < streams[0].workers
        message = length_message(declared, rank, batches, epoch)
        facts.append(Fact("wrong-length", message, [trace], circumstance="partial-batches" if partial else ""))
    yield from sorted(facts, key=lambda fact: fact.circumstance)
