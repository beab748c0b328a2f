"""Traces without processes: a toy pipeline that can be run under any scenario, and the loop of running and judging."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple
from zlib import crc32

from repro_loader.checks import families, verdict
from repro_loader.checks.evidence import Evidence
from repro_loader.report.catalog import FIXES
from repro_loader.scenario.names import FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace import events
from repro_loader.trace.packing import Numbers
from repro_loader.trace.trace import Trace

SHUFFLER = "torch.Generator made at sampler.py:5"


def run(ranks=1, workers=0, **others):
    """A scenario, of one epoch unless it says otherwise."""
    return Scenario(ranks, workers, **{"start": "fork", "epochs": 1, **others})


class At:
    """Where a pipeline's code runs. It also has the fields of the scenario."""

    def __init__(self, scenario, rank, epoch, worker=None, step=0):
        vars(self).update(vars(scenario), rank=rank, epoch=epoch, worker=worker, step=step)

    def is_nudged(self, generator):
        return self.generator in (generator, "*")


class Noise(NamedTuple):
    """A generator that is drawn from for each sample."""

    state: Callable  # (at, value); equal states give equal numbers
    name: str = "random.Random made at data.py:7"
    fresh: bool = False
    used: bool = True


def dealt(at, values):
    """The correct share of a rank, or of a stream's worker."""
    return values[at.rank :: at.ranks][at.worker or 0 :: 1 if at.worker is None else at.workers]


def by_rank(*shares):
    """On this many ranks each gets the given share; on any other number the data is dealt out."""
    return lambda at, values: shares[at.rank] if at.ranks == len(shares) else dealt(at, values)


def shuffled(values, seed):
    return random.Random(repr(seed)).sample(list(values), len(values))


@dataclass
class Pipeline:
    """By default a correct loader over twelve indexed samples. Each callable field first gets an `At`."""

    share: Callable = dealt
    size: int = 12
    batch: int = 2
    stream: bool = False
    drop_last: bool = False
    keyed: bool = False
    visible: bool = True  # whether there is a DataLoader to observe
    fields: Callable = lambda at, value: {"id": value}
    shuffle: Callable | None = None  # gives the seed
    noise: tuple = ()
    length: Callable = lambda at, batches: None
    volume: Callable | None = None  # per sample; with it, a wrapper changes each batch
    loader: Callable = lambda at: {}
    extra: Callable = lambda at: []  # events at the end of each rank
    built: dict = field(default_factory=dict)
    sweep_kind: str = ""

    def run(self, scenario, replicas=1):
        happened, ranks = [], scenario.resume_on[0] if scenario.resume_on else scenario.ranks
        for rank in range(ranks):
            own = [events.Built(**{"kind": "loader", **self.built})]
            for epoch in range(scenario.epochs):
                own += self._epoch(scenario.but(ranks=ranks), rank, epoch)
            for event in (*own, *self.extra(At(scenario, rank, scenario.epochs))):
                event.rank = rank
                happened.append(event)
        return trace(happened, scenario, groups=[rank // replicas for rank in range(ranks)])

    def _batches(self, scenario, rank, epoch):
        """Return `(worker, values)` in the order of delivery."""
        at, values = At(scenario, rank, epoch), list(range(self.size))
        if self.shuffle:
            values = shuffled(values, (self.shuffle(at), at.is_nudged(SHUFFLER)))
        workers, turns = list(range(scenario.workers)) or [None], []
        for worker in workers if self.stream else [None]:
            share = list(self.share(At(scenario, rank, epoch, worker), values))
            starts = range(0, len(share) - (self.batch - 1) * self.drop_last, self.batch)
            owners = [worker] if self.stream else workers
            turns.append([(owners[n % len(owners)], share[at : at + self.batch]) for n, at in enumerate(starts)])
        return [each for turn in zip_longest(*turns) for each in turn if each]

    def _epoch(self, scenario, rank, epoch):
        at, batches, steps = At(scenario, rank, epoch), self._batches(scenario, rank, epoch), {}
        yield events.EpochStart(epoch, self.length(at, len(batches)))
        if self.shuffle:
            yield events.RankDraws([events.Draw(SHUFFLER, repr(self.shuffle(at)), True)])
        if self.visible:
            layout = {"stream": True} if self.stream else {"size": self.size, "parts": [self.size]}
            layout |= {"workers": at.workers, "start": at.start, "batch_size": self.batch, "drop_last": self.drop_last}
            yield events.Loader(**{**layout, **self.loader(at)})
        fetches = []
        for number, (worker, values) in enumerate(batches[: None if scenario.sweep else scenario.last_batch]):
            step = steps[worker] = steps.get(worker, -self.batch) + self.batch
            fetches.append(self._fetch(scenario, rank, epoch, worker, step, number, values))
        for fetch, (_, values) in zip(fetches[: scenario.max_batches], batches, strict=False):
            yield from self._delivery(at, fetch, values)
        if len(batches) <= scenario.max_batches:
            yield events.EpochEnd(epoch)
            return
        if scenario.sweep:
            yield from self._sweeps(fetches, batches)
        skimmed = [crc32(fetch.digest.encode()) for fetch in fetches[scenario.max_batches : scenario.last_batch]]
        to_end = len(batches) <= scenario.last_batch
        yield events.EpochEnd(epoch, True, len(batches) if to_end or scenario.sweep else None, skimmed, to_end)

    def _fetch(self, scenario, rank, epoch, worker, step, number, values):
        samples, draws = [], []
        for place, value in enumerate(values):
            at = At(scenario, rank, epoch, worker, step + place)
            fields = {path: str(content) for path, content in self.fields(at, value).items()}
            for noise in self.noise:
                state = repr((noise.name, noise.state(at, value), at.is_nudged(noise.name)))
                draws.append(events.Draw(noise.name, state, noise.fresh, step=place))
                if noise.used:
                    fields["x"] = str(crc32(repr((fields.get("x"), value, state)).encode()))
            samples.append(events.Sample(None if self.stream else value, fields, fields))
        digest = repr([sample.fields for sample in samples])
        return events.Fetch(digest, samples, number, draws=draws, worker=worker, pid=100 * rank + (worker or 0))

    def _delivery(self, at, fetch, values):
        fields = {path: " ".join(each.fields[path] for each in fetch.samples) for path in fetch.samples[0].fields}
        volume = len(values) * (self.volume(at) if self.volume else 1)
        if self.visible:
            yield from (fetch, events.Yielded(fetch.digest))
        ids = list(map(str, values)) if self.keyed else None
        yield events.Batch(at.epoch, "wrapped" * bool(self.volume) + fetch.digest, fields, fields, volume, ids)

    def _sweeps(self, fetches, batches):
        kind, readers = self.sweep_kind or ("key" if self.keyed else "content" if self.stream else "index"), {}
        for fetch, (worker, values) in zip(fetches, batches, strict=True):
            numbers = [crc32(repr(each.fields).encode()) for each in fetch.samples] if kind == "content" else values
            readers.setdefault(worker if self.stream else None, []).extend(numbers)
        return [events.Sweep(kind, Numbers("q", numbers), worker=worker) for worker, numbers in readers.items()]


def trace(happened=(), scenario=None, **others):
    """A trace of these events, ten nanoseconds apart. It is complete unless one is a failure or a hang."""
    for number, event in enumerate(happened, 1):
        event.time, event.thread = 10 * number, event.thread or "MainThread"
    return Trace(scenario or run(), [*happened, events.Finished()], **others)


class Outcome:
    """A verdict, in the terms that tests compare."""

    def __init__(self, statements, options=None, evidence=None):
        self.evidence = evidence
        self.verdict = verdict.decide(statements, options or Options(), FAMILY_OF)
        self.found = {each.fact.name: each.severity for each in self.verdict.findings}
        self.notes = " ".join(self.verdict.notes)

    def only(self, name, words="", severity="error"):
        """Return the fact of the one finding, which must be as described."""
        assert self.found == {name: severity}
        fact = self.verdict.findings[0].fact
        assert words in fact.message
        assert fact.cause in (*FIXES, "")
        return fact

    def passed(self, *names):
        """Tell whether these checks passed, with no finding at all."""
        return not self.found and all(self.verdict.checks[name] == ("passed", "") for name in names)

    def why_unchecked(self, *names):
        ((state, reason),) = {self.verdict.checks[name] for name in names}
        assert state == "not-checked"
        return reason

    @property
    def shown_by(self):
        """The scenarios that show the first finding."""
        return {each.scenario for each in self.verdict.findings[0].shown_by}


def scenarios_of(fact):
    return [each.scenario for each in fact.runs]


def judged(family, *traces, **options):
    """Judge these traces, and make no other run."""
    evidence = Evidence(Options(**options), traces)
    return Outcome(families.judge(evidence, [family]), evidence.options, evidence)


def checked(family, pipeline, *scenarios, **options):
    """Run the scenarios, and whatever else the family asks for."""
    evidence, todo = Evidence(Options(**options)), scenarios
    while todo:
        evidence.add([pipeline.run(scenario, evidence.options.replicas) for scenario in todo])
        statements, todo = families.judge(evidence, [family]), evidence.wanted
        assert len(evidence.traces) < 50, "the checks never stop asking"
    return Outcome(statements, evidence.options, evidence)
