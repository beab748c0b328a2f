"""The same seed must give the same output, whatever the timing, the start method and the process counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from itertools import chain

from repro_loader.checks.compare import (
    batch_difference,
    columns,
    comparable_epochs,
    content_difference,
    id_column,
    pass_difference,
    same_global_order,
    same_indexing,
)
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Passed, Statements, Unchecked, status
from repro_loader.scenario.platform import START_METHODS
from repro_loader.scenario.profiles import PROFILES
from repro_loader.trace.events import Batch, Devices, DeviceUse, Fetch, Loader, OutsideInput
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed

_RUNS = ("first run", "second run")
# Later than the planned rerun, so that a seed from a coarse clock has had time to change.
_CONFIRMATION = 2


def is_repeatable(evidence: Evidence, trace: Trace) -> bool:
    rerun = evidence.ask(trace.scenario.but(attempt=_CONFIRMATION))
    return rerun is not None and batch_difference(trace, rerun) is None


def judge(evidence: Evidence) -> Statements:
    races = list(_races(evidence))
    yield from races
    racing = bool(races) or any(not loader.in_order for _, loader in evidence.events(Loader))
    yield from _noise(evidence)
    yield from _surroundings(evidence, racing)
    yield from () if racing else _habits(evidence)
    yield from _start_methods(evidence)
    yield from _worker_counts(evidence)
    yield from _rank_counts(evidence)
    delivering = [base for base, _ in evidence.pairs(attempt=0) if base.of(Batch)]
    yield status("nondeterministic", delivering, "no scenario delivered batches twice")
    off = evidence.options.delays == "off"
    yield status("timing-dependent", list(evidence.pairs(delays=None)), "delays are off" if off else "no delayed run")


def _timing(message: str, runs: list[Trace], witness: list[str]) -> Fact:
    chosen = any(not loader.in_order for loader in runs[0].of(Loader))
    reason = "out-of-order" if chosen else ""
    return Fact("timing-dependent", message, runs, witness, circumstance=reason, cause=reason)


def _races(evidence: Evidence) -> Iterator[Fact]:
    for base, delayed in evidence.pairs(delays=None):
        witness = batch_difference(base, delayed, ("no delays", "with delays"))
        if witness and is_repeatable(evidence, base):
            yield _timing("The output changes when only the timing does.", [delayed, base], witness)


def _noise(evidence: Evidence) -> Iterator[Fact]:
    """Find reruns that differ, and tell plain noise from a race."""
    unstable = [(a, b, witness) for a, b in evidence.pairs(attempt=0) if (witness := batch_difference(a, b, _RUNS))]
    if not unstable:
        return
    (base, rerun, witness), also = unstable[0], [each for pair in unstable for each in pair[:2]]
    also += [delayed for usual, delayed in evidence.pairs(delays=None) if batch_difference(usual, delayed)]
    alone = [trace for trace in evidence.plain if trace.scenario.readers == 1]
    for trace in alone[:1] + [trace for trace in alone if trace.scenario.workers][:1]:
        if base.scenario.readers > 1:
            is_repeatable(evidence, trace)  # if it is not, it comes first next time
    watched = evidence.ask(base.scenario.but(experiment="sources"))
    inputs = watched.of(OutsideInput) if watched else []
    # Libraries read the clock and the pid all the time, so that counts only where nothing else was read.
    inputs = [read for read in inputs if not read.by_library or read.source == "OS entropy"] or inputs
    inputs = sorted(inputs, key=lambda read: read.source != "OS entropy")
    several = base.scenario.readers > 1 or (base.workers or 0) > 1
    if several and not (inputs and inputs[0].source == "OS entropy"):
        message = "Reruns differ, but only while several workers or ranks run."
        yield dataclasses.replace(_timing(message, [base, rerun], witness), also=also)
        return
    if inputs:
        cause = f"it reads {' and '.join(dict.fromkeys(read.source for read in inputs))}"
        cause += ", as a generator with no seed does" * cause.endswith("OS entropy")
    elif base.scenario.seeding == "none":
        cause = "nothing seeds the global generators"
    else:
        cause = "no entropy, clock or pid was read, so suspect state left over in a file, a server or C code"
    site = next((read.site for read in inputs if read.site), "")
    message = f"Two runs with the same seed differ: {cause}."
    yield Fact("nondeterministic", message, [base, rerun], witness, site, also=also)


def _surroundings(evidence: Evidence, racing: bool) -> Iterator[Fact]:
    for base, other in evidence.pairs(hash_seed=1):
        labels = [f"PYTHONHASHSEED={trace.scenario.hash_seed}" for trace in (base, other)]
        witness = batch_difference(base, other, labels)
        if witness and not (racing and (base.workers or 0) + base.scenario.ranks > 2) and is_repeatable(evidence, base):
            message = "The output changes with Python's hash seed, which differs each time that Python starts."
            yield Fact("nondeterministic", message, [other, base], witness, cause="hash-seed")
    for base, other in evidence.pairs(experiment=None):
        if other.scenario.experiment == "listings" and (listings := other.of(OutsideInput)):
            witness = batch_difference(base, other, ("this disk's order", "reversed"))
            if witness and is_repeatable(evidence, base):
                message = "The output depends on directory order, which differs on another file system."
                runs, site = [other, base], listings[-1].site
                yield Fact("nondeterministic", message, runs, witness, site, "directory-order", "listing")


def _habits(evidence: Evidence) -> Iterator[Fact]:
    for base, other in evidence.pairs(habit=None):
        later = zip(chain(*base.epochs[1:]), chain(*other.epochs[1:]), strict=False)
        witness = next(filter(None, (pass_difference(a, b, ("undisturbed", "disturbed")) for a, b in later)), None)
        if witness and not base.truncated:
            habit = "an early break" if other.scenario.habit == "break" else "a stray next()"
            message = f"Later epochs change after {habit}."
            yield Fact("nondeterministic", message, [other, base], witness, circumstance="habit")


def _start_methods(evidence: Evidence) -> Statements:
    name, compared = "start-method-dependent", False
    for other in (trace for trace in evidence.plain if trace.scenario.start != evidence.plain[0].scenario.start):
        usual = evidence.plain[0].scenario
        base = evidence.find(other.scenario.but(start=usual.start, epochs=usual.epochs))
        if base is None:
            continue
        compared = compared or base.start != other.start
        witness = batch_difference(base, other, (usual.start, other.scenario.start))
        if witness and is_repeatable(evidence, base):
            yield Fact(
                name, f"The output differs between {usual.start} and {other.scenario.start}.", [other, base], witness
            )
    wanted = evidence.options.start or PROFILES[evidence.options.profile].start
    lacking = [start for start in wanted if start not in START_METHODS]
    if lacking:
        yield Unchecked(name, f"this platform has no {listed(lacking)}")
    elif not any(trace.start for trace in evidence.plain):
        yield Unchecked(name, "no DataLoader started a worker")
    elif len({trace.scenario.start for trace in evidence.plain}) > 1:
        yield status(name, compared, "the loader fixes its own start method")
    else:
        yield Unchecked(name, "only one start method ran")


def _varying(evidence: Evidence, factor: str) -> Iterator[tuple[Trace, Trace]]:
    """Pair each run with the one that differs only in having the lowest value of `factor`."""
    for other in evidence.plain:
        values = sorted({getattr(trace.scenario, factor) for trace in evidence.plain})
        base = next(filter(None, (evidence.find(other.scenario.but(**{factor: value})) for value in values)))
        if base is not other and not (other.scenario.attempt or other.scenario.delays):
            yield base, other


def _follows_textbook(*traces: Trace) -> bool:
    draws = (draw for trace in traces for fetch in trace.of(Fetch) for draw in fetch.draws)
    return any(draw.generator.startswith("global") and not draw.fresh for draw in draws)


def _worker_counts(evidence: Evidence) -> Statements:
    name, pairs = "worker-count-dependent", list(_varying(evidence, "workers"))
    for base, other in pairs:
        labels = [counted(trace.scenario.workers, "worker") for trace in (base, other)]
        if not (in_batches := batch_difference(base, other, labels)):
            continue
        content = content_difference(base, other, labels)
        first, second = (columns(trace.epochs[0]) for trace in (base, other))
        collated = len(first) > 1 and [key for key in first if first[key] != second.get(key)] == ["<batch>"]
        if content or collated:
            textbook = "textbook" if _follows_textbook(base, other) else ""
            message = "A sample's content changes with the worker count."
            yield Fact(name, message, [other, base], content or in_batches, circumstance=textbook)
        else:
            yield Fact(name, "The order changes with the worker count.", [other, base], in_batches, "", "worker-order")
    if any(base.workers != other.workers for base, other in pairs):
        yield Passed(name)
    else:
        ignored = "the pipeline ignores the worker count; pass env.num_workers to a DataLoader"
        yield Unchecked(name, ignored if pairs else "only one worker count ran")


def _rank_counts(evidence: Evidence) -> Statements:
    name, pairs = "world-size-dependent", list(_varying(evidence, "ranks"))
    # Arithmetic on a real device and on a simulated one may round differently.
    pairs = [
        pair
        for pair in pairs
        if len({event.simulated for trace in pair for event in trace.of(Devices)}) < 2
        or all(use.action == "pins memory" for use in pair[0].of(DeviceUse))
    ]
    for base, other in pairs:
        labels = [counted(trace.scenario.ranks, "rank") for trace in (base, other)]
        if content := content_difference(base, other, labels):
            textbook = "textbook" if _follows_textbook(base, other) else ""
            yield Fact(name, "A sample's content changes with the rank count.", [other, base], content, "", textbook)
            continue
        for epoch in comparable_epochs(base, other):
            passes = [evidence.passes(trace, epoch) for trace in (base, other)]
            column = id_column(*map(columns, passes), by_index=same_indexing(base, other))
            copies = all(columns([each]) == columns(passes[0]) for each in passes[1])
            if column and not copies and not same_global_order(passes[0], passes[1], column):
                witness = [f"epoch {epoch} on {labels[1]} is not the order on {labels[0]}, dealt out"]
                yield Fact(name, "The order changes with the rank count.", [other, base], witness, "", "rank-order")
    seen = any(len(columns(other.epochs[0])) > 1 for _, other in pairs if other.epochs)
    yield status(name, seen, "no samples could be told apart" if pairs else "only one rank count ran")
