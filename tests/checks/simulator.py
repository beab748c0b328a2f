"""Traces without processes: a toy pipeline that can be run under any scenario, and the loop of running and judging."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple
from zlib import crc32

from repro_loader.checks import judging, registry
from repro_loader.checks.coverage import disjoint
from repro_loader.checks.evidence import Evidence
from repro_loader.history import events
from repro_loader.history.storage import History
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, KEY, Rows, column_of
from repro_loader.search import verdict
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import KINDS, ResumeOn
from repro_loader.settings.scenario import Extent, Scenario

SHUFFLER = "torch.Generator made at sampler.py:5"


def run(ranks=1, workers=0, **others):
    """A scenario, of one epoch unless it says otherwise. Its perturbations go by the keys of its JSON."""
    fields = {name: others.pop(name) for name in [*others] if name in vars(Scenario()) or name in Extent._fields}
    others = {name: value for name, value in others.items() if value is not None and value != ()}
    return Scenario.from_json({"start": "fork", "epochs": 1, **others}).but(ranks=ranks, workers=workers, **fields)


def changed(scenario, **others):
    """The same scenario with other fields or further perturbations."""
    return run(**{**scenario.to_json(), "params": scenario.params, **others})


class At:
    """Where a pipeline's code runs. It also has the fields of the scenario."""

    def __init__(self, scenario, rank, epoch, worker=None, step=0):
        vars(self).update({kind.key: None for kind in KINDS}, **scenario.to_json())
        vars(self).update(vars(scenario), **scenario.extent._asdict(), scenario=scenario, hash_seed=scenario.hash_seed)
        vars(self).update(generator=self.reseed and self.reseed[0], rank=rank, epoch=epoch, worker=worker, step=step)
        self.local_rank = rank % (scenario.ranks // scenario.nodes_in_use)

    def is_reseeded(self, generator):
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
    cut: Callable | None = None  # gives which of a batch's samples the loop receives as rows; None if it cannot be cut

    def run(self, scenario, replicas=1):
        return trace(self.events(scenario), scenario, groups=[rank // replicas for rank in range(scenario.ranks)])

    def events(self, scenario):
        happened, ranks = [], (scenario.get(ResumeOn) or scenario).ranks
        for rank in range(ranks):
            own = [events.Built(**{"kind": "loader", **self.built})]
            for epoch in range(scenario.epochs):
                own += self._epoch(scenario.but(ranks=ranks), rank, epoch)
            for event in (*own, *self.extra(At(scenario, rank, scenario.epochs))):
                event.rank = rank
                happened.append(event)
        return happened

    def _batches(self, scenario, rank, epoch):
        """Return `(worker, values)` in the order of delivery."""
        at, values = At(scenario, rank, epoch), list(range(self.size))
        if self.shuffle:
            values = shuffled(values, (self.shuffle(at), at.is_reseeded(SHUFFLER)))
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
        # A stream cannot list its samples, so a run that needs them all reads it to its end.
        read = batches if scenario.extent.sweep and self.stream else batches[: scenario.extent.last_batch]
        for number, (worker, values) in enumerate(read):
            step = steps[worker] = steps.get(worker, -self.batch) + self.batch
            yield from self._delivery(scenario, rank, epoch, worker, step, number, values)
        if scenario.extent.sweep and len(read) < len(batches):
            listed = [value for _, values in batches for value in values]
            rows = Rows(len(listed), {KEY if self.keyed else INDEX: column_of(listed)})
            yield events.Listed(epoch, rows, column_of([len(values) for _, values in batches]))
        yield events.EpochEnd(epoch, truncated=len(read) < len(batches))

    def _delivery(self, scenario, rank, epoch, worker, step, number, values):
        samples, draws, detailed = [], [], number < scenario.extent.max_batches
        for place, value in enumerate(values):
            at = At(scenario, rank, epoch, worker, step + place)
            fields = {path: str(content) for path, content in self.fields(at, value).items()}
            for noise in self.noise:
                state = repr((noise.name, noise.state(at, value), at.is_reseeded(noise.name)))
                draws.append(events.Draw(noise.name, state, noise.fresh, step=place))
                if noise.used:
                    fields["x"] = str(crc32(repr((fields.get("x"), value, state)).encode()))
            samples.append(fields)
        at, digest, rows = At(scenario, rank, epoch), repr(samples), Rows.of(samples, samples)
        if self.visible:
            rows.columns |= {} if self.stream else {INDEX: column_of(values)}
            yield events.Fetch(digest, rows, number, 0, draws, detailed, worker=worker, pid=100 * rank + (worker or 0))
            yield events.Yielded(digest)
        elif draws:
            yield events.RankDraws(draws)
        received = self.cut(at, samples) if self.cut else samples
        fields = {path: " ".join(each[path] for each in received) for path in samples[0]}
        yield events.Batch(
            epoch,
            digest="wrapped" * bool(self.volume) + digest,
            fields=fields,
            shown=fields if detailed else {},
            volume=len(received) * (self.volume(at) if self.volume else 1),
            rows=Rows.of(received, received) if self.cut else None,
            keys=Rows(len(values), {KEY: column_of(values)}) if self.keyed else None,
            detailed=detailed,
        )


def whole(at, samples):
    return samples


def trace(happened=(), scenario=None, **others):
    """A trace of these events, ten nanoseconds apart. It is complete unless one is a failure or a hang."""
    for number, event in enumerate(happened, 1):
        event.time, event.thread = 10 * number, event.thread or "MainThread"
    return Trace(History(scenario or run(), [*happened, events.Finished()], **others))


class Outcome:
    """A verdict, in the terms that tests compare."""

    def __init__(self, statements, options=None, evidence=None):
        self.evidence = evidence
        self.verdict = verdict.decide(statements, options or Options(), registry.FINDINGS)
        self.found = {each.fact.name: each.severity for each in self.verdict.findings}
        self.notes = " ".join(self.verdict.notes)

    def only(self, name, words="", severity="error"):
        """Return the fact of the one finding, which must be as described."""
        assert self.found == {name: severity}
        fact = self.verdict.findings[0].fact
        assert words in fact.message
        return fact

    def status(self, name):
        return self.verdict.checks[name].status

    def passed(self, *names):
        """Tell whether these checks passed, with no finding at all."""
        return not self.found and all(self.status(name) == "passed" for name in names)

    def why_unchecked(self, *names):
        ((state, reason),) = {(self.status(name), self.verdict.checks[name].reason) for name in names}
        assert state == "not-checked"
        return reason

    @property
    def shown_by(self):
        """The scenarios that show the first finding."""
        return {each.scenario for each in self.verdict.findings[0].shown_by}


def scenarios_of(fact):
    return [each.scenario for each in fact.runs]


def judge(evidence, family):
    return judging.judge(evidence, [check for check in registry.CHECKS if check.family == family])


def judged(family, *traces, **options):
    """Judge these traces, and make no other run."""
    evidence = Evidence(Options(**options), traces)
    return Outcome(judge(evidence, family), evidence.options, evidence)


def checked(family, pipeline, *scenarios, **options):
    """Run the scenarios, and whatever else the family asks for."""
    evidence, todo = Evidence(Options(**options)), scenarios
    while todo:
        evidence.add([pipeline.run(scenario, evidence.options.replicas) for scenario in todo])
        statements, todo = judge(evidence, family), evidence.wanted
        assert len(evidence.traces) < 50, "the checks never stop asking"
    return Outcome(statements, evidence.options, evidence)


def compared(first, second, *scenarios):
    """Judge whether two pipelines are disjoint."""
    sides = [Evidence(Options(), map(each.run, scenarios or [run()])) for each in (first, second)]
    return Outcome(disjoint.judge(*sides))
