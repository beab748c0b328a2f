"""Two pipelines, such as training and validation, must have no sample in common on any rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from repro_loader.checks.circumstances import FEW_IN_COMMON
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.outcomes import Blind, Held, Statement, Statements, Violated, violations
from repro_loader.checks.ranks import ignores_ranks
from repro_loader.history.events import FILE, PassCut, Read
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX, KEY, concatenated
from repro_loader.ledger.account import UNREAD
from repro_loader.ledger.alignment import Span, size_of
from repro_loader.ledger.diff import among, diff, distinct
from repro_loader.ledger.identity import PASS_A_KEY, Identity, is_telling
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Table
from repro_loader.ledger.tokens import Tokens, longest
from repro_loader.ledger.units import is_named_by_its_text
from repro_loader.wording import counted

Names = tuple[str, str] | None

_NAME = "shard-overlap"
_WITNESSES = 3
_UNNAMED = ("the first", "the second")
_NATURAL_SHARE = 0.05
_SPLIT_ONCE = "Split the data once, before any oversampling and with one seed on all ranks, and build both from that."


def judge(first: Evidence, second: Evidence, of_script: Names = None) -> Statements:
    """`of_script` names two loaders that nobody has asked to compare.

    Only their first epochs are held against each other, since the later ones may be other folds.
    """
    # Copies of a single-process script may each make a split of their own.
    runs = [one for one in first.plain if not (of_script and one.is_distributed and ignores_ranks(first))]
    pairs = [(one, other) for one in runs if (other := second.find(one.scenario)) and one.epochs and other.epochs]
    if not pairs:
        yield Blind(_NAME, "no scenario ran for both pipelines")
        return
    by_rows = list(_judge_rows(first, second, pairs, of_script))
    if of_script and all(isinstance(each, Blind) for each in by_rows):
        by_rows = list(_judge_origins(first, second, of_script)) or by_rows
    first_text, second_text = (Tokens.of(trace, 0) for trace in pairs[0])
    if not first_text or not second_text:
        yield from by_rows
        return
    common, _, is_much = second_text.in_common_with(first_text)
    is_text_alone = is_named_by_its_text(first.identity, first.reference)
    if is_much and (is_text_alone or not violations(by_rows)):
        yield _text_in_common(pairs[0][0], second_text, common, of_script)
    elif is_text_alone and isinstance(by_rows[0], Violated) and not common:  # The equal rows hold only a preamble.
        yield Held(_NAME) if first_text.closed and second_text.closed else Blind(_NAME, UNREAD)
    else:
        yield from by_rows


def _in_common(trace: Trace, what: str, witness: list[str], of_script: Names, *, few: bool, fix: str) -> Violated:
    subject = f"The {of_script[0]} and {of_script[1]} loaders" if of_script else "The two pipelines"
    circumstance = FEW_IN_COMMON if of_script and few else None
    return Violated(_NAME, f"{subject} have {what} in common.", [trace], witness, circumstance=circumstance, fix=fix)


def _judge_origins(first: Evidence, second: Evidence, names: tuple[str, str]) -> Statements:
    """Augmented samples are still known by their files, or by their places in a dataset that both loaders wrap."""
    one, other = first.followed, second.followed
    if not one or not other or one.scenario != other.scenario:
        return
    sides = [_origins(trace) for trace in (one, other)]
    for source in sorted(sides[0].keys() & sides[1].keys(), reverse=True):
        if common := sorted(sides[0][source] & sides[1][source]):
            noun = "the file" if source == FILE else "the underlying dataset's sample"
            witness = [f"{noun} {each} is in both" for each in common[:_WITNESSES]]
            yield _in_common(first.baseline, counted(len(common), "sample"), witness, names, few=False, fix=_SPLIT_ONCE)
        else:
            yield Blind(_NAME, UNREAD) if one.truncated or other.truncated else Held(_NAME)


def _origins(trace: Trace) -> dict[str, set[str]]:
    """Return those of each kind that every sample has one of its own of."""
    reads = list({read.index: read for read in trace.of(Read) if read.rank == 0}.values())
    found = {source: {read.origins.get(source, "") for read in reads} for read in reads[:1] for source in read.origins}
    return {source: each for source, each in found.items() if len(each - {""}) == len(reads) > 1}


def holds_nothing_out(training: Evidence, evaluation: Evidence) -> bool:
    """Tell whether next to every batch of an evaluation with no loader has some of the training data.

    It may score batches of that data on purpose, before or after the others, so one evaluation must be seen whole.
    """
    first, second = training.baseline, evaluation.baseline
    if second.of(PassCut):
        return False
    if (known_text := Tokens.of(first, 0)) and (text := Tokens.of(second, 0)):
        steps = text.steps_with(text.in_common_with(known_text).telling)
    elif identities := _common_identity(training, evaluation):
        known, samples = Samples.of(identities[0], first, 0), Samples.of(identities[1], second, 0)
        steps = samples.table.steps()[among(samples.names, known.names)]
    else:
        return False
    return len(distinct(steps)) > (1 - _NATURAL_SHARE) * max(each.read for each in second.passes)


def _text_in_common(trace: Trace, second: Tokens, common: list[Span], of_script: Names) -> Violated:
    names, size = of_script or _UNNAMED, size_of(common)
    witness = [
        f"{second.quote(span)} of row {second.text.row_at(span.start)} in {names[1]} are in {names[0]} too"
        for span in longest(common)
    ]
    fix = "Split the documents before you pack or window them, and build both pipelines from that split."
    few = size < _NATURAL_SHARE * len(second.text)
    return _in_common(trace, counted(size, "token"), witness, of_script, few=few, fix=fix)


def _judge_rows(first: Evidence, second: Evidence, pairs: list[tuple[Trace, Trace]], of_script: Names) -> Statements:
    if not (identities := _common_identity(first, second)):
        samplers = [side.identity.fields == (KEY,) for side in (first, second)]
        one_sampler = "only one of the two is a sampler; hand over two samplers or two loaders"
        no_field = f"the two have no stable field in common that tells samples apart; {PASS_A_KEY}"
        yield Blind(_NAME, one_sampler if any(samplers) else no_field)
    else:
        statements = [_judge_pair(identities, pair, of_script) for pair in pairs]
        # Where the whole epochs are listed, the runs with more workers need read no more than a prefix.
        is_seen_whole = isinstance(statements[0], Held)
        yield from (each for each in statements if not (is_seen_whole and isinstance(each, Blind)))


def _common_identity(first: Evidence, second: Evidence) -> list[Identity]:
    """Return what names samples alike in both, each in the view of its own identity."""
    sides = [first.identity, second.identity]
    if any(side.fields == (KEY,) or not side.reliable for side in sides):
        return sides if sides[0].fields == sides[1].fields == (KEY,) else []
    common = tuple(path for path in sides[0].stable if path in sides[1].stable)
    if sides[0].fields == sides[1].fields == (INDEX,) and _split_one_dataset(first.baseline, second.baseline, common):
        return sides
    by_content = [dataclasses.replace(side, fields=common) for side in sides]
    runs = (first.baseline, second.baseline)
    epochs = [Samples.of(*side, 0, listed=True) for side in zip(by_content, runs, strict=True)]
    # A row that was cut from a batch has other digests than the sample that it was made from.
    same_view = len({side.view in (View.ROWS, View.COLUMNS) for side in sides}) == 1
    return by_content if common and same_view and all(map(_tells_apart, epochs)) else []


def _tells_apart(samples: Samples) -> bool:
    """A sampler may repeat samples, so where there are indices, each counts once."""
    names, indices = samples.names, samples.table.rows.columns.get(INDEX)
    return is_telling(names) if indices is None else 2 * len(distinct(names)) >= len(distinct(indices)) > 0


def _split_one_dataset(first: Trace, second: Trace, stable: Sequence[str]) -> bool:
    """Two datasets of equal length are each read whole, or differ in content."""
    layouts = {tuple(loader.parts) for trace in (first, second) for loader in trace.loaders_in(0)}
    whole = [Table.of(trace, 0, View.FETCHED, listed=True) for trace in (first, second)]
    sizes = [len(distinct(table.rows.columns[INDEX])) for table in whole if table.complete and len(table)]
    if len(layouts) != 1 or len(sizes) < 2 or min(sizes) >= sum(*layouts) - whole[0].tail:
        return False
    one, other = (Table.of(trace, 0, View.FETCHED).rows for trace in (first, second))
    return not len(diff(one.columns[INDEX], other.columns[INDEX]).changed(one.combined(stable), other.combined(stable)))


def _judge_pair(identities: list[Identity], traces: tuple[Trace, Trace], of_script: Names) -> Statement:
    sides = [Samples.by_epoch(*side, listed=True) for side in zip(identities, traces, strict=True)]
    sides = [epochs[:1] for epochs in sides] if of_script else sides
    first, second = (concatenated(each.names for each in epochs) for epochs in sides)
    if not len(common := second[among(second, first)]):
        return Held(_NAME) if all(each.closed for epochs in sides for each in epochs) else Blind(_NAME, UNREAD)
    witness, names = [], of_script or _UNNAMED
    for name in list(dict.fromkeys(common[: _WITNESSES**2].tolist()))[:_WITNESSES]:
        (one, row), (other, other_row) = (_find(name, epochs) for epochs in sides)
        witness.append(
            f"sample {identities[1].label(other, other_row)} is in {names[0]} on {one.origin(row)} "
            f"and in {names[1]} on {other.origin(other_row)}"
        )
    few = not identities[0].is_exact and len(common) < _NATURAL_SHARE * len(second)
    fact = _in_common(traces[0], counted(len(distinct(common)), "sample"), witness, of_script, few=few, fix=_SPLIT_ONCE)
    if traces[0].scenario.seeding == "per-rank":
        fact.message += " Ranks with different seeds disagree on the split: give it a generator of its own."
    return fact


def _find(name: int, epochs: list[Samples]) -> tuple[Table, int]:
    return next((each.table, int((each.names == name).argmax())) for each in epochs if name in each.names)
