"""Show the samples of a step, the steps of a sample, or a whole stream in brief."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repro_loader.checks.compare import batch_difference
from repro_loader.errors import UsageError
from repro_loader.history.events import BuiltModel, Contents, Failure, Files, Requested, Value
from repro_loader.history.passes import Pass
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, KEY, number_for, readable
from repro_loader.launch.host.runner import Progress
from repro_loader.questions.answers import Answer, labelled
from repro_loader.questions.feeds import samples_of, steps_of, view_of
from repro_loader.questions.overview import overview_of
from repro_loader.questions.subjects import CannotTell, Subject, as_target, title_of, why_it_failed
from repro_loader.search.model_choice import has_moved_the_seed
from repro_loader.search.virtual_ranks import NotVirtual, VirtualRuns
from repro_loader.settings.limits import MAX_EPOCHS, MAX_RANKS, MAX_VIRTUAL_RANKS
from repro_loader.settings.options import Options
from repro_loader.settings.parsing import checked, several, whole
from repro_loader.settings.perturbations import Inspect, LeaveUnseeded, Position, Scout
from repro_loader.settings.profiles import USUAL_PROCESSES
from repro_loader.settings.scenario import USUAL_BATCHES, Scenario
from repro_loader.settings.script import Script
from repro_loader.wording import counted

_OVERVIEW_BATCHES = 256
_WHOLE_EPOCHS = 10**9  # batches
_MOST_IN_A_TERMINAL, _LONGEST_LINE, _LONGEST_RUN = 64, 600, 8


@dataclass
class Sample:
    step: int
    epoch: int
    rank: int
    index: int | None
    key: str | None = None
    files: list[str] = field(default_factory=list)
    contents: dict[str, Value] = field(default_factory=dict)
    batch: int = 0  # within its epoch
    row: int = 0

    def __str__(self) -> str:
        name = self.key or self.index
        return f"step {self.step}, epoch {self.epoch}, rank {self.rank}" + ("" if name is None else f": sample {name}")

    @staticmethod
    def runs_in(value: Value) -> list[tuple[str, bool]]:
        """Return its text in runs of tokens that are all trained on, or all not."""
        runs = itertools.groupby(value.pieces, key=lambda piece: piece[1])
        return [("".join(_folded(word for word, _ in pieces)), is_trained) for is_trained, pieces in runs]

    def texts(self) -> dict[str, str]:
        return {
            path: "".join(f"[[{words}]]" if is_trained else words for words, is_trained in self.runs_in(value)).strip()
            or value.text
            for path, value in self.contents.items()
        }


@dataclass(repr=False)
class Shown(Answer):
    subject: str  # what is shown, and with which counts
    samples: list[Sample] = field(default_factory=list)
    overview: list[tuple[str, str]] = field(default_factory=list)
    doubt: str = ""  # why the user's own run may have had other samples

    @property
    def ok(self) -> bool:
        return not self.doubt

    @property
    def headline(self) -> str:
        return f"{self.subject}; your own run may differ, since {self.doubt}" if self.doubt else self.subject

    def body(self) -> Iterator[str]:
        yield from labelled(self.overview, indent=0)
        for sample in self.samples[:_MOST_IN_A_TERMINAL]:
            rows = [*(("file", file) for file in sample.files), *sample.texts().items()]
            yield str(sample)
            yield from labelled((path or "value", _shortened(text)) for path, text in rows)
        if (more := len(self.samples) - _MOST_IN_A_TERMINAL) > 0:
            yield f"and {more} more, which --json and --html hold"

    def facts(self) -> dict[str, Any]:
        samples = [{**vars(each), "contents": each.texts()} for each in self.samples]
        return {"samples": samples, "overview": dict(self.overview), "doubt": self.doubt}


def _folded(words: Iterable[str]) -> Iterator[str]:
    """Padding would push the text out of sight."""
    for word, run in itertools.groupby(words):
        count = len(list(run))
        yield f"{word} ({count} times)" if count > _LONGEST_RUN else word * count


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE // 2]} ... {text[-_LONGEST_LINE // 2 :]}"


def options_from(given: dict[str, Any]) -> Options:
    """A run of more ranks than can really be started is replayed on virtual ones."""
    counts = checked("ranks", given.get("ranks") or (), several(whole(1, MAX_VIRTUAL_RANKS)))
    is_large = max(counts, default=0) > MAX_RANKS
    return Options.parse({**given, "ranks": None, "virtual_ranks": counts} if is_large else given)


def show(target: Any, options: Options, step: Any, sample: Any, progress: Progress | None = None) -> Shown:
    target, sample = as_target(target), None if sample is None else str(sample)
    step = None if step is None else checked("step", step, whole(1, 10**12))
    for name in ("ranks", "virtual_ranks", "workers"):
        if len(getattr(options, name) or ()) > 1:
            raise UsageError(f"{name}: show replays one run, so give the count that yours had")
    ranks = (options.virtual_ranks or options.ranks or [_launched(target) or options.fewest_ranks])[0]
    may_skip = step is not None and sample is None and not isinstance(target, Script)
    why_not = "only a step of a loader or a sampler can be shown on virtual ranks"
    if step and may_skip and (ranks > USUAL_PROCESSES or step > USUAL_BATCHES or options.virtual_ranks):
        try:
            return _on_virtual_ranks(target, options, ranks, step)
        except NotVirtual as reason:
            why_not = str(reason)
    if ranks > MAX_RANKS:
        raise CannotTell(f"{ranks} ranks are more than the {MAX_RANKS} that can really run, and {why_not}")
    with Subject(target, options, progress) as subject:
        ranks = ranks if options.ranks or options.virtual_ranks else max(ranks, min(subject.ranks))
        base = subject.base.but(ranks=ranks, workers=(options.workers or [subject.own_workers])[0], extra_passes=0)
        base = base.but(epochs=options.epochs or 2)
        return _in_brief(subject, base) if step is None and sample is None else _replayed(subject, base, step, sample)


def _launched(target: Any) -> int:
    return target.ranks_per_node * target.nodes if isinstance(target, Script) else 0


def _counts(scenario: Scenario) -> str:
    return f"{counted(scenario.ranks, 'rank')} with {counted(scenario.workers, 'worker')}"


def _training(subject: Subject, scenario: Scenario) -> Trace:
    streams, number = list(subject.run(scenario).values()), subject.options.loader or 1
    if number > len(streams):
        raise UsageError(
            f"loader: the script trains on {counted(len(streams), 'loader')}, so there is no number {number}"
        )
    return streams[number - 1]


def _in_brief(subject: Subject, base: Scenario) -> Shown:
    trace = _training(subject, base.but(max_batches=subject.options.max_batches or _OVERVIEW_BATCHES, sweep=True))
    scouts = subject.scouts or [_training(subject, base.but(epochs=1, max_batches=_OVERVIEW_BATCHES).plus(Scout()))]
    return Shown(title_of(subject.target), [], f"the stream on {_counts(base)}", overview=overview_of(trace, scouts))


def _as_far_as(subject: Subject, base: Scenario, step: int) -> Trace:
    """Run until every rank is past the step. A short run shows how many batches and epochs that takes."""
    scenario, reached = base.but(epochs=1, max_batches=min(step + 1, _OVERVIEW_BATCHES)), 0
    while True:
        trace = _training(subject, scenario)
        steps = [[each for epoch in steps_of(trace, rank) for each in epoch] for rank in range(scenario.ranks)]
        earlier, reached = reached, min(max(own, default=0) for own in steps)
        is_whole = trace.stops_by_itself or all(each.whole for each in trace.passes)
        if reached > step or (reached == step and is_whole):
            return trace
        has_ended = reached == earlier or len(trace.epochs) < scenario.epochs if is_whole else scenario.epochs > 1
        if has_ended:
            raise UsageError(f"step: training ends with step {reached}, so there is no step {step}")
        if not is_whole:
            batches = math.ceil((step + 1) * len(steps[0]) / max(1, reached - 1))
            scenario = scenario.but(max_batches=max(batches, 2 * scenario.extent.max_batches * (reached == earlier)))
        elif (epochs := math.ceil(scenario.epochs * step / reached)) > MAX_EPOCHS:
            raise UsageError(f"step: an epoch has {reached // scenario.epochs}, and at most {MAX_EPOCHS} are replayed")
        else:
            scenario = scenario.but(epochs=epochs, max_batches=_WHOLE_EPOCHS)


def _samples_in(trace: Trace, is_wanted: Callable[[int], bool]) -> Iterator[Sample]:
    view, steps = view_of(trace), [steps_of(trace, rank) for rank in range(trace.scenario.ranks)]
    for each in (each for each in trace.passes if any(map(is_wanted, steps[each.rank][each.epoch]))):
        rows, sizes = samples_of(each, view)
        starts, indices, keys = np.cumsum([0, *sizes.tolist()]), rows.columns.get(INDEX), rows.columns.get(KEY)
        for batch, step in enumerate(steps[each.rank][each.epoch]):
            for row, place in enumerate(range(starts[batch], starts[batch + 1]) if is_wanted(step) else ()):
                key = None if keys is None else rows.shown.get(place, {}).get(KEY, readable(int(keys[place])))
                index = indices if indices is not None else keys if trace.built.kind == "sampler" else None
                number = None if index is None else int(index[place])
                yield Sample(step, each.epoch, each.rank, number, key, batch=batch, row=row)


def _is_named(sample: Sample, name: str) -> bool:
    names = (name, repr(name), readable(number_for(repr(name))))
    return sample.key in names if sample.key is not None else str(sample.index) == name


def _replayed(subject: Subject, base: Scenario, step: int | None, name: str | None) -> Shown:
    length = subject.options.max_batches or _WHOLE_EPOCHS
    trace = _as_far_as(subject, base, step) if step else _training(subject, base.but(max_batches=length))
    samples = list(_samples_in(trace, lambda each: step in (None, each)))
    if name is not None and all(each.index is None and each.key is None for each in samples):
        raise UsageError("sample: these samples have no index; name the field that holds their ids with key=")
    samples = [each for each in samples if name is None or _is_named(each, name)]
    samples.sort(key=lambda each: (each.step, each.rank))
    # The second run both records the contents and shows whether the first can be repeated.
    wanted = Inspect(tuple(sorted({Position(each.epoch, each.batch) for each in samples})))
    is_unseeded = subject.is_script and not subject.options.seeding
    again = _training(subject, trace.scenario.plus(wanted, LeaveUnseeded() if is_unseeded else None))
    _fill_in(samples, again)
    what = f"of step {step}" if name is None else f"that are {name}, in {counted(len(trace.epochs), 'epoch')}"
    shown = Shown(title_of(subject.target), [], f"{counted(len(samples), 'sample')} {what} on {_counts(base)}", samples)
    if difference := batch_difference(trace, again):
        shown.doubt = f"two runs differ at {difference.place}"
    elif any(has_moved_the_seed(model, trace) for model in trace.of(BuiltModel)):
        shown.doubt = "building the real model would move the generator that the data draws from; pass --model=real"
    if any(is_trained for each in samples for value in each.contents.values() for _, is_trained in value.pieces):
        shown.notes.append("The tokens that the batch's labels ask for are marked.")
    return shown


def _fill_in(samples: list[Sample], trace: Trace) -> None:
    contents = {(each.epoch, each.rank, each.number): each.rows for each in trace.of(Contents)}
    files = {(each.rank, each.digest): each.by_sample for each in trace.of(Files)}
    for each in samples:
        rows = contents.get((each.epoch, each.rank, each.batch), [])
        each.contents = rows[each.row] if each.row < len(rows) else {}
        own: list[Pass] = [passes[each.rank] for passes in trace.epochs[each.epoch :][:1]]
        for fetch in (fetch for one in own for fetch in one.fetches[each.batch :][:1]):
            each.files = next(iter(files.get((each.rank, fetch.digest), [])[each.row :]), [])


def _on_virtual_ranks(target: Any, options: Options, ranks: int, step: int) -> Shown:
    scenario = options.scenario(ranks=ranks, virtual=True).plus(Inspect((Position(0, step - 1),)))
    (trace,) = VirtualRuns(target, options).run([scenario])
    if trace.of(Failure):
        raise CannotTell(f"{title_of(target)} did not run with {scenario}: {why_it_failed(trace)}")
    samples = [
        Sample(step, each.epoch, each.rank, index, batch=each.number, row=row)
        for each in trace.of(Requested)
        for row, index in enumerate(each.indices)
    ]
    _fill_in(samples, trace)
    notes = ["The ranks were virtual, and only the first few loaded their samples."]
    if any(each.has_draws for each in trace.of(Requested)):
        notes.append("Loading draws random numbers, so your run had these samples with other draws.")
    subject = f"{counted(len(samples), 'sample')} of step {step} on {counted(ranks, 'rank')}"
    return Shown(title_of(target), notes, subject, samples)
