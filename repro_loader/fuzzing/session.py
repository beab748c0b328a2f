"""One call of `fuzz`, from its budget to its report."""

from __future__ import annotations

import dataclasses
import math
import time
from contextlib import suppress
from typing import Any

import hypothesis

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.checks.outcomes import Note, Statement, Unexamined
from repro_loader.checks.registry import FINDINGS
from repro_loader.errors import UsageError
from repro_loader.fuzzing.parameters import strategies_for
from repro_loader.fuzzing.search import Search, draw, values_of
from repro_loader.fuzzing.trials import FUZZED, NAMES, Outcome, OutOfBudget, Trials
from repro_loader.history.events import Built, Failure, Parameters
from repro_loader.history.trace import Trace
from repro_loader.launch.host.runner import Progress, Runner
from repro_loader.launch.targets.job import name_of
from repro_loader.report.model import Report
from repro_loader.search.planning import failure_after_our_set_epoch, note_of_sparing
from repro_loader.search.reporting import make_report
from repro_loader.settings.options import Options
from repro_loader.settings.parsing import checked, whole
from repro_loader.settings.parsing import seconds as parse_seconds
from repro_loader.settings.perturbations import Scout
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.token import Replay
from repro_loader.wording import counted

_USUAL_SECONDS = 60
_USUAL_EXAMPLES = {False: 100, True: 2000}  # on real ranks, on virtual ones
_BATCHES = 256
_SCOUTS = 3
_RERUNS = 5
_RACES = {"timing-dependent", "nondeterministic", "lock-overlap", "crash"}


def fuzz(
    target: Any,
    options: Options,
    drawn: dict[str, Any],
    examples: Any = None,
    seconds: Any = None,
    progress: Progress | None = None,
) -> Report:
    examples = None if examples is None else checked("examples", examples, whole(1, 10**9))
    seconds = options.budget if seconds is None else checked("seconds", seconds, parse_seconds)
    began = time.monotonic()
    deadline = began + (seconds or (math.inf if examples else _USUAL_SECONDS))
    plain = options.scenario(workers=min(options.workers or [0]), max_batches=options.max_batches or _BATCHES)
    database, key = hypothesis.settings().database, f"repro-loader:{name_of(target)}".encode()
    with Runner(target, options) as runner:
        (scout,) = runner.run([plain.but(ranks=min(options.ranks or [1]), epochs=1, fuzzing=True).plus(Scout())])
        if runner.hung:
            stuck = judge(Evidence(options, [scout]), FUZZED)
            return make_report([name_of(target)], options, stuck, NAMES, [scout], began)
        drawn = strategies_for(next(iter(scout.of(Parameters)), Parameters(["**"], {})), drawn)
        scout = scout if scout.of(Built) else _scout_with_values(runner, scout, drawn)
        only_indices = scout.built.kind == "sampler" or bool(options.virtual_ranks)
        needs_more = scout.truncated or scout.built.state or options.replicas != 1 or options.key or options.invariant
        virtual = bool(options.virtual_ranks) or (only_indices and not needs_more)
        notes: list[Statement] = []
        if not only_indices and (failure := _failure_that_we_cause(runner, scout, plain.epochs)):
            plain, notes = plain.but(spares_dataset=True), [note_of_sparing(failure)]
        trials = Trials(target, options, runner, examples or math.inf, deadline, progress, virtual)
        search = Search(trials, drawn, plain.but(fuzzing=True), uses_workers=not only_indices)
        saved = {value: _saved_example(value, drawn, plain) for value in (database.fetch(key) if database else ())}
        search.run(list(filter(None, saved.values())), examples or (10**9 if seconds else _USUAL_EXAMPLES[virtual]))
        outcome, rate = _confirm(trials, search.shrinker.best, search.shrinker.name) if search.shrinker else (None, "")
    ranks = "virtual" if trials.is_virtual else f"real ({counted(trials.runs, 'run')})"
    notes.insert(0, Note(f"Tried {counted(trials.tried, 'example')}; the ranks were {ranks}."))
    if outcome and not search.complete:
        notes.append(Note("The budget ended before shrinking did, so a smaller setup may fail too."))
    said = outcome.statements if outcome else search.statements.values()
    statements = [each for each in said if not isinstance(each, Note)]
    spoken = {each.name for each in statements}
    unrun = "virtual ranks load no sample" if trials.is_virtual else "fuzzing does not try it; use check"
    notes += [Unexamined(name, unrun) for name in FINDINGS if name not in spoken]
    traces = outcome.traces if outcome else [scout]
    report = make_report([name_of(target)], options, [*statements, *notes], list(FINDINGS), traces, began)
    if outcome:
        test = _regression_test(target, options, outcome.example.but(virtual=traces[0].scenario.virtual))
        report.findings = [
            dataclasses.replace(each, witness=(*each.witness, *filter(None, [rate])), regression_test=test)
            for each in report.findings
        ]
    if database:
        for value, example in saved.items():
            if example is None or trials.errors.get(example) == [] or outcome:
                database.delete(key, value)
        if outcome:
            database.save(key, Replay(outcome.errors[0], (), {}, (outcome.example,)).encode().encode())
    return report


def _scout_with_values(runner: Runner, scout: Trace, drawn: dict[str, Any]) -> Trace:
    """Find out what a factory builds when it has no defaults, or rejects them."""
    for values in draw(values_of(drawn), _SCOUTS) if drawn else ():
        if not scout.of(Built) and not runner.hung:
            (scout,) = runner.run([scout.scenario.but(params=values)])
    return scout


def _failure_that_we_cause(runner: Runner, scout: Trace, epochs: int) -> Failure | None:
    if not (scout.completed and scout.built.has_set_epoch):
        return None
    longer = scout.scenario.without(Scout).but(epochs=epochs)
    failure = failure_after_our_set_epoch(next(iter(runner.run([longer])), None))
    spared = runner.run([longer.but(spares_dataset=True)] if failure else [])
    return failure if any(trace.completed for trace in spared) else None


def _saved_example(value: bytes, drawn: dict[str, Any], plain: Scenario) -> Scenario | None:
    with suppress(UsageError):
        example = Replay.decode(value.decode(errors="replace")).scenarios[0].but(spares_dataset=plain.spares_dataset)
        return example if [name for name, _ in example.params] == list(drawn) else None
    return None


def _confirm(trials: Trials, best: Outcome, name: str) -> tuple[Outcome, str]:
    """Return the outcome to report, on real ranks where that is cheap, and how often a race recurs."""
    if trials.is_virtual:
        real = trials.on_real_ranks(best.example) if best.example.ranks <= 8 else best
        return (real if name in real.errors else best), ""
    reruns = []
    with suppress(OutOfBudget):
        for _ in range(_RERUNS if name in _RACES and best.example.readers > 1 else 0):
            reruns.append(name in trials.attempt([best.example], afresh=True)[0].errors)
    return best, f"it recurred in {sum(reruns)} of {len(reruns)} reruns" if reruns else ""


def _regression_test(target: Any, options: Options, example: Scenario) -> str:
    def source(value: Any) -> str:
        name = name_of(value)
        return name.strip("<>").rpartition(".")[2] if name.startswith("<") else repr(name)

    given = {name: value for name, value in options.given().items() if name not in ("profile", "seed")}
    keywords = "".join(f", {name}={source(value) if callable(value) else repr(value)}" for name, value in given.items())
    values = example.to_json()
    return (
        "def test_regression(repro):\n"
        "    from repro_loader import Scenario\n\n"
        f"    scenario = Scenario.from_json({values!r})\n"
        f"    repro.check({source(target)}, scenario=scenario{keywords})\n"
    )
