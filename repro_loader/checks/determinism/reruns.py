"""The same seed must give the same output, whatever the timing, the start method and the surroundings.

Runs come in pairs that differ in one factor, and the factor names the finding.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from itertools import chain

from repro_loader.checks.check import FindingType, or_use, rule
from repro_loader.checks.compare import (
    Difference,
    baseline_repeats,
    batch_difference,
    blamed,
    differing,
    is_repeatable,
    pass_difference,
)
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Aside, Blind, Circumstance, Statements, Unexamined, Violated, held
from repro_loader.checks.shapes import Shapes
from repro_loader.history.events import Batch, EntropyReplaced, Loader, OutsideInput, OwnWorkers, Undigested
from repro_loader.history.trace import Trace
from repro_loader.settings.names import BY_COUNT
from repro_loader.settings.perturbations import (
    Delays,
    Habit,
    HashSeed,
    Join,
    LeaveUnseeded,
    Perturbation,
    Rerun,
    ReverseListings,
    WatchInputs,
)
from repro_loader.settings.platform import START_METHODS
from repro_loader.settings.profiles import PROFILES
from repro_loader.settings.scenario import Scenario
from repro_loader.wording import listed

_NOISE = "nondeterministic"
_HABIT = Circumstance(
    "note",
    condition="later epochs change only after an early `break` or a stray `next()`",
    remark="Later epochs depend on how much of the first was read; "
    "repro_loader.reference.FixedWorkerLoader avoids that.",
)
_UNSEEDED = Circumstance(
    "warning",
    condition="a script repeats only under the harness's seeding",
    remark="Each launch of yours gets other batches.",
)
_DIRECTORY_ORDER = Circumstance(
    "warning", condition="the only source is the order of a directory listing", remark="On one disk it repeats."
)
_OUT_OF_ORDER = Circumstance(
    "warning", condition="the loader has `in_order=False`", remark="The loader asks for this with in_order=False."
)
_ENTROPY = "OS entropy"
_PATH = re.compile(r"Path\(|['\"][^\s'\"]*[/\\][^\s'\"]")


def plan(shapes: Shapes) -> Iterator[Scenario]:
    yield from shapes.other_start_methods()
    yield shapes.small.scenario.but(sweep=False).plus(Rerun())  # It reads as far as any run, so that late noise shows.
    # A delayed run is a rerun too, and a plain one is asked for if it differs.
    if shapes.wide is not shapes.small and (shapes.profile.thorough or shapes.options.delays == "off"):
        yield shapes.brief(shapes.wide, Rerun())
    yield from shapes.delayed()
    if shapes.profile.thorough:
        yield shapes.brief(shapes.small, ReverseListings())
        yield from (shapes.brief(trace, HashSeed()) for trace in (shapes.small, shapes.wide))
    if shapes.small.built.kind == "script" and not shapes.options.seeding:
        yield shapes.brief(shapes.small, LeaveUnseeded())


@FindingType(
    _NOISE,
    meaning="The same scenario and seed give different output.",
    fix=or_use("Give every generator a seed that comes from the run's seed.", "SeededDataset"),
    circumstances=(_HABIT, _UNSEEDED, _DIRECTORY_ORDER),
    folds=("timing-dependent", "start-method-dependent", *BY_COUNT, "replica-mismatch"),
    essential=True,
)
@FindingType(
    "timing-dependent",
    meaning="The output depends on which worker or rank gets there first.",
    fix="Compute each sample from its index alone, not from a counter, queue or cache that processes share.",
    circumstances=(_OUT_OF_ORDER,),
    folds=("start-method-dependent", *BY_COUNT),
    probes=("delays", "loaders"),
    is_race=True,
)
@FindingType(
    "start-method-dependent",
    meaning="The output differs between fork, spawn and forkserver.",
    fix="Store what workers need on the dataset: a spawned worker sees no changed global and no process group.",
    probes=("loaders",),
)
@rule(plan)
def judge(evidence: Evidence) -> Statements:
    races = list(_races(evidence))
    yield from races
    racing = bool(races) or any(not loader.in_order for _, loader in evidence.events(Loader))
    yield from _noise(evidence)
    yield from _surroundings(evidence, racing)
    yield from () if racing else _habits(evidence)
    yield from _start_methods(evidence)
    yield from _our_seeding(evidence)
    yield held(_NOISE, _compared(evidence, Rerun), "no scenario delivered batches twice")
    reason = "delays are off" if evidence.options.delays == "off" else "no delayed run"
    yield held("timing-dependent", _compared(evidence, Delays), reason)
    if unread := {f"{each.path or 'the value'} (a {each.kind})" for _, each in evidence.events(Undigested)}:
        reason = f"the contents of {listed(sorted(unread), 3)} cannot be read; leave that out with ignore="
        yield Blind(_NOISE, reason)


def _compared(evidence: Evidence, kind: type[Perturbation]) -> list[Trace]:
    """A group is in the evidence only if it gave the batches of a plain run."""
    groups = [trace for trace in evidence.runs_with(Join) if trace.scenario.has(kind)]
    return evidence.showing(Batch, [*(variant for _, variant in evidence.pairs(kind)), *groups])


def _our_seeding(evidence: Evidence) -> Statements:
    """The harness seeds the global generators. A target's caller does that too, but nobody does for a script."""
    if not evidence.plain or evidence.options.seeding:
        return
    baseline = evidence.baseline
    if baseline.built.kind != "script":
        shuffles_globally = any(each.shuffles_globally for each in baseline.of(Loader))
        if shuffles_globally or any(draw.is_as_the_trainer_left_it for draw in baseline.draws):
            yield Aside(
                "The pipeline draws from the global generators, so it repeats only if your training seeds them."
            )
        return
    # Workers take their seeds from torch's generator, and a spawned rank has none of its parent's seeds.
    drawing = [trace for trace in evidence.comparable if trace.workers and trace.draws and _has_own_workers(trace)]
    for base in (baseline, *sorted(drawing, key=lambda trace: not trace.is_distributed)[:1]):
        if not (unseeded := evidence.ask(base.scenario.but(sweep=False).plus(LeaveUnseeded()))):
            yield Blind(_NOISE, "the script did not run without the harness's seeding")
        elif difference := batch_difference(base, unseeded):
            if baseline_repeats(evidence) if base is baseline else is_repeatable(evidence, base):
                message = "The script repeats only because the harness seeds the global generators before it starts."
                fix = "Seed random, NumPy and torch as each rank starts, before the data is split or shuffled."
                witness = difference.lines("seeded", "as it is")
                yield Violated(_NOISE, message, [unseeded, base], witness, circumstance=_UNSEEDED, fix=fix)
            return


def _has_own_workers(trace: Trace) -> bool:
    return any(each.count for each in trace.of(OwnWorkers))


def _timing(message: str, runs: list[Trace], witness: list[str]) -> Violated:
    fact = Violated("timing-dependent", message, runs, witness)
    if any(not loader.in_order for loader in runs[0].of(Loader)):
        fact.circumstance, fact.fix = _OUT_OF_ORDER, "Leave in_order at True if runs must repeat."
    return fact


def _races(evidence: Evidence) -> Statements:
    for base, delayed, difference in differing(evidence, Delays):
        witness = difference.lines("no delays", "with delays")
        yield blamed(evidence, _timing("The output changes when only the timing does.", [delayed, base], witness))


def _noise(evidence: Evidence) -> Iterator[Violated]:
    """Find reruns that differ, and tell plain noise from a race."""
    if not (unstable := differing(evidence, Rerun)):
        return
    base, rerun, difference = unstable[0]
    witness, also = difference.lines("first run", "second run"), [each for pair in unstable for each in pair[:2]]
    also += [delayed for _, delayed, _ in differing(evidence, Delays)]
    alone = [trace for trace in evidence.plain if trace.scenario.readers == 1]
    for trace in alone[:1] + [trace for trace in alone if trace.scenario.workers][:1]:
        if base.scenario.readers > 1:
            is_repeatable(evidence, trace)  # If it is not, it comes first next time.
    watched = evidence.ask(base.scenario.plus(WatchInputs()))
    inputs = _suspect_inputs(watched) if watched else []
    sources = list(dict.fromkeys(read.source for read in inputs))
    if (base.scenario.readers > 1 or (base.workers or 0) > 1) and _ENTROPY not in sources:
        message = "Reruns differ, but only while several workers or ranks run."
        yield dataclasses.replace(_timing(message, [base, rerun], witness), also=also)
        return
    cause, fix = _cause_and_fix(difference, sources, base.scenario.seeding)
    message = f"Two runs with the same seed differ: {cause}."
    site = next((read.site for read in inputs if read.site), "")
    yield Violated(_NOISE, message, [base, rerun], witness, site=site, fix=fix, also=also)


def _suspect_inputs(watched: Trace) -> list[OutsideInput]:
    replaced = {(_ENTROPY, each.site) for each in watched.of(EntropyReplaced)}
    inputs = [read for read in watched.of(OutsideInput) if (read.source, read.site) not in replaced]
    # Libraries read the clock and the pid all the time, so that counts only where nothing else was read.
    inputs = [read for read in inputs if not read.by_library or read.source == _ENTROPY] or inputs
    return sorted(inputs, key=lambda read: read.source != _ENTROPY)


def _cause_and_fix(difference: Difference, sources: list[str], seeding: str) -> tuple[str, str]:
    # Collation turns a field of text into a list, whose items have numbers.
    field = re.sub(r"(\.\d+)+$", "", difference.fields[0]) if difference.fields else ""
    leave_out = f"pass ignore={field!r}" if field else "give it a field of its own and pass ignore="
    if all(map(_PATH.search, difference.values)):
        fix = f"A temporary path is no training data: {leave_out}, or keep only the file's name."
        return "a sample holds a path that is new in each run", fix
    if sources == [_ENTROPY]:
        return f"it reads {_ENTROPY}, as a generator with no seed does", ""
    if sources:
        fix = f"If {sources[0]} seeds a generator, use the run's seed instead. If it is only recorded, {leave_out}."
        return f"it reads {' and '.join(sources)}", "" if _ENTROPY in sources else fix
    if seeding == "none":
        return "nothing seeds the global generators", ""
    fix = "Take results in a fixed order, start from the same files and servers, and seed C libraries too."
    suspects = "processes or threads of your own that race, or state left over in a file, a server or C code"
    return f"no entropy, clock or pid was read, so suspect {suspects}", fix


def _surroundings(evidence: Evidence, racing: bool) -> Statements:
    for base, other, difference in differing(evidence, HashSeed):
        if not (racing and (base.workers or 0) + base.scenario.ranks > 2):
            message = "The output changes with Python's hash seed, which differs each time that Python starts."
            witness = difference.lines(*(f"PYTHONHASHSEED={trace.scenario.hash_seed}" for trace in (base, other)))
            fix = "Sort a set before you iterate it, and replace hash() with zlib.crc32 or hashlib."
            yield blamed(evidence, Violated(_NOISE, message, [other, base], witness, fix=fix))
    for base, other, difference in differing(evidence, ReverseListings):
        for listing in other.of(OutsideInput)[-1:]:
            message = "The output depends on directory order, which differs on another file system."
            witness, fix = difference.lines("this disk's order", "reversed"), "Put sorted() around the listing."
            fact = Violated(_NOISE, message, [other, base], witness, site=listing.site, fix=fix)
            yield blamed(evidence, dataclasses.replace(fact, circumstance=_DIRECTORY_ORDER))


def _habits(evidence: Evidence) -> Iterator[Violated]:
    for base, other in evidence.pairs(Habit):
        later = map(pass_difference, chain(*base.epochs[1:]), chain(*other.epochs[1:]))
        if not base.truncated and (difference := next(filter(None, later), None)):
            habit = "an early break" if other.scenario.get(Habit) == Habit("break") else "a stray next()"
            message = f"Later epochs change after {habit}."
            witness = difference.lines("undisturbed", "disturbed")
            yield Violated(_NOISE, message, [other, base], witness, circumstance=_HABIT)


def _start_methods(evidence: Evidence) -> Statements:
    name, compared = "start-method-dependent", []
    for other in evidence.plain:
        if base := evidence.under_the_usual_start(other):
            compared += [other] if base.start != other.start else []
            if difference := batch_difference(base, other):
                starts = base.scenario.start, other.scenario.start
                message = f"The output differs between {' and '.join(starts)}."
                yield blamed(evidence, Violated(name, message, [other, base], difference.lines(*starts)))
    wanted = evidence.options.start or PROFILES[evidence.options.profile].start
    if lacking := [start for start in wanted if start not in START_METHODS]:
        yield Blind(name, f"this platform has no {listed(lacking)}")
    elif not any(trace.start for trace in evidence.plain):
        yield Unexamined(name, "no DataLoader started a worker", applies=bool(evidence.showing(Loader)))
    elif len({trace.scenario.start for trace in evidence.plain}) > 1:
        yield held(name, compared, "the loader fixes its own start method")
    else:
        yield Unexamined(name, evidence.or_quick("only one start method ran; start=fork,spawn compares two"))
