"""Check every loader of an unmodified training script, all in the same runs.

The first stream that trains leads: the matrix is planned for it, and the report's statuses are its own. The other
streams are judged on the same runs, and add their faults.
"""

from __future__ import annotations

import dataclasses
import shlex
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repro_loader.checks.check import ORDER, Check
from repro_loader.checks.coverage import disjoint
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.checks.outcomes import Aside, Blind, Held, Note, Statement, Statements, Violated, violations
from repro_loader.checks.registry import FINDINGS, checks_of
from repro_loader.checks.resume import restarts, states
from repro_loader.errors import UsageError
from repro_loader.history.events import Definition, RankDraws, ScriptStopped
from repro_loader.history.generators import describe_generator
from repro_loader.history.streams import TRAIN, Stream
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Progress, Runner
from repro_loader.report.model import Report
from repro_loader.search.checking import warm_up_for
from repro_loader.search.gathering import Plan, Step, gather
from repro_loader.search.planning import Matrix
from repro_loader.search.reporting import make_report, obstacle_in
from repro_loader.search.script_runs import RunsOfStream, ScriptRuns
from repro_loader.search.surveying import Survey, survey
from repro_loader.settings.names import FAMILIES, MISSING, OVERLAP
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Scout
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.script import Script
from repro_loader.wording import listed

_ONLY_IN_TRAINING = ("repeated-epoch", "seed-ignored", "weak-shuffle", "uneven-ranks", "resume-mismatch")
_OF_SHARDING = (OVERLAP, MISSING, "uneven-ranks")
_NO_DATA = "the script iterated no DataLoader and trained no model"


@dataclass
class _Judged:
    stream: Stream | None
    evidence: Evidence
    statements: list[Statement]


def investigate_script(
    script: Script,
    options: Options,
    families: Collection[str] = FAMILIES,
    scenarios: Sequence[Scenario] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run the matrix, or the given scenarios."""
    _refuse_misuse(script, options)
    began = time.monotonic()
    checks = [restarts.CHECK_OF_SCRIPTS if check is states.judge else check for check in checks_of(families)]
    target = dataclasses.replace(script, restart_arguments=tuple(shlex.split(options.restart_args or "")))
    with Runner(target, options, progress) as runner:
        runs = ScriptRuns(runner)
        if scenarios is None:
            warm_up_for(runner, Evidence(options), checks)
            found = survey(runs, options)
            runner.budget = options.budget
        else:
            runs.make(scenarios)
            found = Survey(options, failed=list(scenarios))
        streams = _chosen(runs.streams.known, options.loader if scenarios is None else None)
        judged = list(_judge_streams(runs, streams, found, checks))
    for number, stream in enumerate(runs.streams.known, 1):
        for made in runs.made.values():
            if trace := made.streams.get(stream):
                trace.subject = f"Loader {number}, {stream}"
    statements = [*_introductions(runs.streams.known), *found.statements, *_pooled(judged)]
    if "coverage" in families:
        statements += _disjointness(judged)
    names = [finding.name for check in checks for finding in check.findings]
    if not streams:
        statements += [Blind(name, _NO_DATA) for name in names if judged[0].evidence.completed]
    lead = judged[0].evidence
    obstacle = obstacle_in(lead) if scenarios is None else ""
    report = make_report([str(script)], found.options, statements, names, lead.traces, began, obstacle)
    return dataclasses.replace(report, target=script.path, traces=_one_trace_for_each_run(runs, judged))


def _refuse_misuse(script: Script, options: Options) -> None:
    if not script.is_module and not Path(script.path).is_file():
        raise UsageError(f"there is no script {script.path!r}")
    if options.in_place and options.restart_args is not None:
        raise UsageError("restart_args needs every run to start from the same files, which in_place turns off")
    if options.virtual_ranks:
        raise UsageError("virtual_ranks checks a sampler, and cannot run a script")


def _chosen(known: list[Stream], number: int | None) -> list[Stream]:
    """Return the streams to judge, the leading one first."""
    if number is None or not known:
        return sorted(known, key=lambda stream: stream.role != TRAIN)
    if number > len(known):
        numbered = listed(f"{place} is {stream}" for place, stream in enumerate(known, 1))
        raise UsageError(f"loader: there is no number {number}; {numbered}")
    return [known[number - 1]]


def _judge_streams(runs: ScriptRuns, streams: list[Stream], found: Survey, checks: list[Check]) -> Iterator[_Judged]:
    of_the_loop = [check for check in checks if check.family == "supervision"]
    checks = [check for check in checks if check not in of_the_loop]
    lead = streams[0] if streams else None
    evidence = _evidence_for(lead, found.options)
    matrix = Matrix(Evidence(found.options), checks, found.base)
    matrix.evidence, matrix.forecast = evidence, runs.runner.forecast
    planned: list[Step] = []

    def plan() -> Plan:
        yield found.failed
        for step in matrix if found.base else ():
            planned.append(step)
            yield step

    statements = gather(RunsOfStream(runs, lead, leads=True), evidence, checks, plan())
    statements += _from_the_scouts(runs, lead, found.options, of_the_loop)
    yield _Judged(lead, evidence, [*statements, *matrix.notes, *_early_ends(evidence)])
    others = [check for check in checks if check is not restarts.CHECK_OF_SCRIPTS]
    for_others = dataclasses.replace(found.options, source=None, mixture=None, invariant=None)
    for stream in streams[1:]:
        evidence = _evidence_for(stream, for_others)
        evidence.planners = matrix.evidence.planners
        of_stream = RunsOfStream(runs, stream, leads=False)
        # With no loader, evaluation has no epochs, and is only held against the training data.
        own = others if stream.has_loader else []
        statements = gather(of_stream, evidence, own, [found.failed, *planned])
        # A pass with no name may prepare data for its own rank, but then it is made only once.
        is_scored = stream.role != "evaluation" or any(len(trace.epochs) > 1 for trace in evidence.traces)
        if stream.role != TRAIN and stream.has_loader and is_scored:
            statements += _from_the_scouts(runs, stream, found.options, of_the_loop)
        yield _Judged(stream, evidence, statements)


def _from_the_scouts(runs: ScriptRuns, stream: Stream | None, options: Options, checks: list[Check]) -> list[Statement]:
    """Only the survey's runs train on every batch, and those are not among the evidence of the matrix."""
    scouts = [made for scenario, made in runs.made.items() if scenario.has(Scout) and scenario.steps != 1]
    evidence = _evidence_for(stream, options)
    evidence.add(made.streams[stream] for made in scouts if stream in made.streams)
    return [each for each in judge(evidence, checks) if not isinstance(each, Note)]


def _evidence_for(stream: Stream | None, options: Options) -> Evidence:
    """Rank counts that the user chose say that training is sharded. Evaluation need not be."""
    trains = stream is None or stream.role == TRAIN
    evidence = Evidence(options if trains else dataclasses.replace(options, ranks=None, nodes=None))
    evidence.discovered, evidence.trains = not options.start, trains
    return evidence


def _early_ends(evidence: Evidence) -> Statements:
    for trace, stop in evidence.events(ScriptStopped):
        if len(trace.epochs) < trace.scenario.epochs:
            yield Note(f"The script failed once a loader was cut short, so it ran fewer epochs: {stop.error}")


def _introductions(streams: list[Stream]) -> Statements:
    for number, stream in enumerate(streams, 1):
        without = (
            f"{'Training' if stream.role == TRAIN else 'Evaluation'} uses no DataLoader, so {stream} were watched."
        )
        yield Aside(f"Loader {number} is {stream}." if stream.has_loader else without, stream.in_brief)


def _pooled(judged: list[_Judged]) -> Statements:
    """A finding is reported once, from the stream where it is gravest and simplest, and names the others."""
    faults = [(each, fact) for each in judged for fact in each.statements if _is_a_fault(each, fact)]
    for each, fact in faults:
        if isinstance(fact, Violated) and each.stream and not _is_of_the_whole_script(fact):
            others = {other.stream.name for other, also in faults if other.stream and _is_alike(fact, also)}
            also_in = [f"also in: {listed(sorted(others - {each.stream.name}))}"] if len(others) > 1 else []
            witness = [str(each.stream), *also_in, *fact.witness]
            yield dataclasses.replace(fact, witness=witness, site=fact.site or _site(each.stream, fact))
        else:
            yield fact
    lead, *rest = judged
    yield from (statement for statement in lead.statements if not isinstance(statement, Violated))
    for each in rest:
        yield from _gaps(each)


def _is_a_fault(judged: _Judged, statement: Statement) -> bool:
    is_training = judged.stream is None or judged.stream.role == TRAIN
    return isinstance(statement, Violated) and (is_training or statement.name not in _ONLY_IN_TRAINING)


def _is_of_the_whole_script(fact: Violated) -> bool:
    return fact.name in ("crash", "hang", *FAMILIES["locks"]) or (fact.name == "wrong-pin-device" and bool(fact.site))


def _is_alike(fact: Violated, other: Statement) -> bool:
    return isinstance(other, Violated) and (other.name, other.circumstance) == (fact.name, fact.circumstance)


def _site(stream: Stream, fact: Violated) -> str:
    """Data is shared out where the sampler or the loader is built, unless the user has written a class for that."""
    trace = fact.runs[0]
    defined = {each.role for each in trace.of(Definition)}
    if fact.name not in _OF_SHARDING:
        has_a_suspect = defined & {*(fact.suspects or FINDINGS[fact.name].suspects)}
        return "" if has_a_suspect else stream.first.built or stream.first.used
    if defined & {*ORDER}:
        return ""
    if stream.has_loader:
        return stream.sampler_site or stream.first.built
    sites = (describe_generator(draw.generator)[1] for event in trace.of(RankDraws) for draw in event.draws)
    return next(filter(None, sites), stream.first.used)


def _gaps(judged: _Judged) -> Statements:
    """Coverage has not passed unless it has for all the training data. A gap in evaluation is only noted."""
    assert judged.stream
    name = judged.stream.name
    if not judged.evidence.plain and judged.stream.has_loader:
        yield Note(f"The {name} loader was not checked: no run showed it by itself.")
    for each in judged.statements:
        if isinstance(each, (Held, Blind)) and each.name == "ungathered-evaluation":
            yield each
        elif isinstance(each, Blind) and each.name in (OVERLAP, MISSING):
            if judged.stream.role == TRAIN:
                yield dataclasses.replace(each, reason=f"{name}: {each.reason}")
            elif not each.of_ranks:
                yield Note(f"The coverage of the {name} loader was not checked in full: {each.reason}.")


def _disjointness(judged: list[_Judged]) -> Statements:
    """The same loader, or one that the script calls training data, may be evaluated on purpose."""
    usable = [(each.stream, each.evidence) for each in judged if each.stream and each.evidence.plain]
    for (train, first), (other, second) in ((one, another) for one in usable for another in usable):
        if train.role != TRAIN or other.role == TRAIN or train.first.loader == other.first.loader:
            continue
        said = list(disjoint.judge(first, second, of_script=(train.name, other.name)))
        if other.role not in ("validation", "test"):
            if violations(said):
                yield Note(f"The {other.name} loader has some of the training data, and no name says it is held out.")
            continue
        if not other.has_loader and violations(said) and not disjoint.holds_nothing_out(first, second):
            said = [Blind(OVERLAP, "a script with no loader may evaluate on its training data too, on purpose")]
        facts = violations(said)
        yield from (dataclasses.replace(f, witness=[str(train), *f.witness], site=other.first.built) for f in facts)
        if doubts := [each.reason for each in said if isinstance(each, Blind) and not facts]:
            yield Note(f"Whether {train.name} and {other.name} share samples was not checked: {doubts[0]}.")
        elif all(isinstance(each, Held) for each in said):
            yield Aside(f"The {train.name} and {other.name} loaders have no sample in common.")


def _one_trace_for_each_run(runs: ScriptRuns, judged: list[_Judged]) -> list[Trace]:
    """It is that of a stream with a finding, or else of the leading stream."""
    chosen = []
    for made in runs.made.values():
        traces = [made.streams[each.stream] for each in judged if each.stream in made.streams]
        chosen.append(max([*traces, made.run], key=lambda trace: bool(trace.findings)))
    return sorted(chosen, key=lambda trace: trace.scenario.size)
