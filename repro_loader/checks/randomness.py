"""Random streams must differ between readers and epochs, follow the seed, and leave the trainer's alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from repro_loader.checks.compare import INDEX, SAMPLE, batch_difference, columns, id_column
from repro_loader.checks.determinism import is_repeatable
from repro_loader.checks.draws import Use, duplicates, repeats, uses
from repro_loader.checks.effects import Effect, effect_of
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Passed, Statements, Unchecked, status
from repro_loader.trace.digest import combine
from repro_loader.trace.events import Fetch, Reseed
from repro_loader.trace.trace import Trace
from repro_loader.wording import listed

_TOO_MANY_FOR_CHANCE = 10  # samples, for two fair shuffles to agree
_MAX_SUSPECTS = 8  # each costs a run


def judge(evidence: Evidence) -> Statements:
    runs = [trace for trace in evidence.plain if trace.epochs and not _adds_nothing(evidence, trace)]
    yield from _duplicates(evidence, runs)
    yield from _repeats(evidence, runs)
    yield from _shuffled_once(evidence)
    yield from _seed(evidence)
    for trace, reseed in evidence.events(Reseed):
        message = f"Loading reseeds the global generator of {reseed.generator} in the training process."
        witness = [
            f"{reseed.who}, epoch {trace.epoch_of(reseed)}: dropout and all else now draw from the loader's seed"
        ]
        yield Fact("global-rng-clobbered", message, [trace], witness, reseed.site.strip("?"))
    found = [(trace, use) for trace in runs for use in uses(evidence, trace, 0)]
    in_fetches = any(use.batch is not None for _, use in found)
    yield status("duplicate-randomness", in_fetches, "no fetch draws random numbers")
    drawing = any(len(trace.epochs) > 1 for trace, use in found if use.batch is not None or not _is_trainers(use))
    several = any(len(trace.epochs) > 1 for trace in runs)
    yield status("repeated-epoch", drawing, "nothing draws random numbers" if several else "no run had a second epoch")
    in_rank = any(fetch.worker is None for _, fetch in evidence.events(Fetch)) or any(
        not trace.workers for trace in runs
    )
    yield status("global-rng-clobbered", in_rank, "no run loaded samples in the training process")


def _adds_nothing(evidence: Evidence, trace: Trace) -> bool:
    """Tell whether a simpler run shows the same draws. Experiments on a spawned run take seconds each."""
    usual = evidence.plain[0].scenario
    twin = evidence.find(trace.scenario.but(start=usual.start, epochs=usual.epochs))
    same_output = trace.scenario.start != usual.start and twin and not batch_difference(twin, trace)
    return bool(trace.scenario.delays or trace.scenario.attempt or trace.scenario.habit or same_output)


def _is_trainers(use: Use) -> bool:
    """A global generator as the harness or torch seeded it."""
    return use.draw.generator.startswith("global") and " seeded at " not in use.draw.generator


def _describe(generator: str) -> tuple[str, str]:
    """Return a generator's kind, and the line that made or seeded it."""
    name = generator.rpartition("#")[0] or generator
    for verb in (" made at ", " seeded at "):
        name, _, site = name.partition(verb)
        if site:
            break
    return f"the {name} generator" if name.startswith("global") else f"a {name}", site


def _reads_one_stream(evidence: Evidence, trace: Trace, epoch: int, first: Use, second: Use) -> bool:
    """Readers may each make the whole stream from one seed and keep a share: they then deliver what one reader does."""
    reference = evidence.reference(trace)
    same_reader = (first.rank, first.worker) == (second.rank, second.worker)
    if same_reader or reference.scenario.readers > 1 or reference is trace or epoch >= len(reference.epochs):
        return False
    usual = Counter(columns(reference.epochs[epoch]).get(SAMPLE, []))
    # The reference's prefix holds only the start of each reader's share.
    steps = len(reference.epochs[epoch][0].fetches) // trace.scenario.readers if reference.truncated else None
    fetches = [fetch for each in evidence.passes(trace, epoch) for fetch in each.fetches[:steps]]
    ours: Counter[Hashable] = Counter(combine(sample.fields) for fetch in fetches for sample in fetch.samples)
    return bool(ours) and (ours - usual).total() <= ours.total() // 8


def _unknown(name: str, generator: str) -> Unchecked:
    return Unchecked(
        name, f"{_describe(generator)[0]} gives the same numbers twice, to an effect that could not be told"
    )


def _too_many(name: str, suspects: int) -> Statements:
    if suspects > _MAX_SUSPECTS:
        yield Unchecked(
            name, f"{suspects} generators give the same numbers twice, and {_MAX_SUSPECTS} were followed up"
        )


def _duplicates(evidence: Evidence, runs: list[Trace]) -> Statements:
    suspects: dict[tuple[str, bool, str], list[tuple[Trace, int, Use, Use]]] = defaultdict(list)
    for trace in runs:
        for epoch in range(len(trace.epochs)):
            for (generator, across_ranks), pair in duplicates(uses(evidence, trace, epoch)).items():
                if _reads_one_stream(evidence, trace, epoch, *pair):
                    continue
                suspects[generator, across_ranks, trace.scenario.seeding * across_ranks].append((trace, epoch, *pair))
    ordered = sorted(suspects.items(), key=lambda item: item[0][1])
    yield from _too_many("duplicate-randomness", len(suspects))
    for (generator, across_ranks, seeding), sightings in ordered[:_MAX_SUSPECTS]:
        (trace, epoch, first, second), also = sightings[0], [each[0] for each in sightings]
        circumstance = "ranks-seeded-alike" if across_ranks else ""
        if seeding == "same":
            twin = evidence.ask(trace.scenario.but(seeding="per-rank"))
            if twin and (generator, True) not in duplicates(uses(evidence, twin, epoch)):
                circumstance = "textbook"
        effect = effect_of(evidence, trace, generator).kind
        if effect != "content":
            yield from [_unknown("duplicate-randomness", generator)] * (effect == "unknown")
            continue
        who = "ranks" if across_ranks else "samples" if first.worker == second.worker else "workers"
        kind, site = _describe(generator)
        message = f"Two {who} draw the same random numbers from {kind}, so they get the same augmentation."
        witness = [f"epoch {epoch}: {first.where} and {second.where} find it in the same state"]
        yield Fact("duplicate-randomness", message, [trace], witness, site, circumstance, f"alike-{who}", also)


def _repeats(evidence: Evidence, runs: list[Trace]) -> Statements:
    suspects: dict[tuple[str, bool], list[tuple[Trace, int, bool]]] = defaultdict(list)
    for trace in runs:
        for epoch in range(1, len(trace.epochs)):
            for generator, keyed in repeats(uses(evidence, trace, epoch - 1), uses(evidence, trace, epoch)).items():
                before, after = (columns(trace.epochs[each]) for each in (epoch - 1, epoch))
                column = id_column(before, after)
                same_order = column is None or before[column] == after[column]
                suspects[generator, same_order].append((trace, epoch, keyed))
    yield from _too_many("repeated-epoch", len(suspects))
    for (generator, same_order), sightings in list(suspects.items())[:_MAX_SUSPECTS]:
        (trace, epoch, keyed), also = sightings[0], [each[0] for each in sightings]
        effect, (kind, site) = effect_of(evidence, trace, generator), _describe(generator)
        before, after = (columns(trace.epochs[each]) for each in (epoch - 1, epoch))
        # With no rerun to be had, a shuffled order that repeats along with a rank's draws speaks for itself.
        indices = columns(trace.epochs[0][:1]).get(INDEX, [])
        shuffled = indices[:-1] != sorted(indices[:-1])  # type: ignore[type-var]
        if effect.kind == "unknown" and shuffled and same_order and not any(fetch.draws for fetch in trace.of(Fetch)):
            effect = Effect("order", INDEX)
        if effect.kind == "unknown":
            yield _unknown("repeated-epoch", generator)
        elif effect.kind == "order" and before[effect.column] == after.get(effect.column):
            message = f"Epoch {epoch} comes in the same shuffled order as epoch {epoch - 1}."
            witness = [f"{kind} begins both epochs in the same state", *_first_samples(trace, effect.column)]
            yield Fact("repeated-epoch", message, [trace], witness, site, cause="same-order", also=also)
        elif effect.kind == "content":
            fixed = keyed and same_order and not shuffled
            message = f"Epoch {epoch} gets the same random augmentation as epoch {epoch - 1}."
            witness = [f"{kind} gives {'each sample' if keyed else 'each reader'} the same numbers in both"]
            yield Fact("repeated-epoch", message, [trace], witness, site, "fixed-noise" if fixed else "", also=also)


def _shuffled_once(evidence: Evidence) -> Statements:
    """Find a shuffle that draws nothing in later epochs: only the seed shows that it is one."""
    for base, other in evidence.pairs(seed=evidence.options.seed):
        if len(base.epochs) < 2 or base.truncated or not other.epochs:
            continue
        first, second, reseeded = map(columns, (base.epochs[0], base.epochs[1], other.epochs[0]))
        name = id_column(first, reseeded)
        if name is None or first[name] != second.get(name) or first[name] == reseeded[name]:
            continue
        if Counter(first[name]) == Counter(reseeded[name]) and len(first[name]) >= _TOO_MANY_FOR_CHANCE:
            fetched = {base.epoch_of(fetch) for fetch in base.of(Fetch)}
            cached = 0 in fetched and 1 not in fetched
            how = "its batches are kept and replayed, as by itertools.cycle" if cached else "it is shuffled only once"
            message = f"Epoch 1 comes in the same shuffled order as epoch 0: {how}."
            witness = _first_samples(base, name)
            yield Fact(
                "repeated-epoch",
                message,
                [base, other],
                witness,
                "",
                "" if cached else "shuffled-once",
                "shuffled-once",
            )


def _first_samples(trace: Trace, column: str) -> list[str]:
    values = columns(trace.epochs[0][:1]).get(column, [])[:8]
    readable = all(len(str(value)) < 16 for value in values)  # longer ones are digests
    return [f"both begin with {listed(values, 8)}"] if readable else []


def _seed(evidence: Evidence) -> Statements:
    name = "seed-ignored"
    pairs = list(evidence.pairs(seed=evidence.options.seed))
    if not pairs:
        yield Unchecked(name, "only one seed ran")
    for base, other in pairs:
        own = [use for use in (uses(evidence, base, 0) if base.epochs else ()) if not _is_trainers(use)]
        if batch_difference(base, other):
            yield Passed(name)
        elif base.built.adapted:
            yield Unchecked(name, "the target takes no env, so it cannot be given another seed")
        elif (
            own
            and (nudged := evidence.ask(base.scenario.but(experiment="nudge", generator="*")))
            and batch_difference(base, nudged)
            and is_repeatable(evidence, base)
        ):
            kind, site = _describe(own[0].draw.generator)
            message = f"The pipeline draws from {kind}, yet another seed gives the same output."
            witness = [f"seeds {base.scenario.seed} and {other.scenario.seed} give the very same batches"]
            yield Fact(name, message, [base, other], witness, site)
        else:
            yield Unchecked(name, "no random draw affects the output")
