"""A read that fails must not be covered up with another sample or a constant.

Swallowed exceptions are common and mostly harmless: a cache misses, or a read is tried again. So the reads that swallow
one are held against those that do not, and something must have come in the sample's place. A variable that otherwise
holds the index ends on another one, or a field that otherwise tells samples apart is a constant or a copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from repro_loader.checks.check import FindingType, on_followed_samples
from repro_loader.checks.outcomes import Blind, Held, Statements, Violated, part_of
from repro_loader.history.events import Read, Swallowed
from repro_loader.history.trace import Trace
from repro_loader.ledger import chance
from repro_loader.wording import counted

_NAME = "substituted-sample"
_FEWEST_CLEAN = 4  # reads, to show what is usual

Cause = tuple[str, str]  # an exception's type, and the line that raised it
Replaced = list[tuple[Read, str]]  # each with what came instead


@FindingType(
    _NAME,
    meaning="A read failed, the exception was swallowed, and another sample or a constant came in its place.",
    fix="Mend or leave out the samples that cannot be read, before training. If some must be skipped, count "
    "them, and stop beyond a limit.",
    severity="warning",
    probes=("reads", "loaders"),
)
@on_followed_samples(_NAME, Read)
def judge(trace: Trace) -> Statements:
    reads = trace.of(Read)
    counts = Counter(cause for read in reads for cause in _causes(read))
    in_every_read = {cause for cause, count in counts.items() if count == len(reads)}
    clean = [read for read in reads if _causes(read).keys() <= in_every_read]
    # A cache may miss in the same reads that fail, and in others too, so the rarer cause is the nearer one.
    for cause in sorted(counts, key=counts.__getitem__):
        failed = [read for read in reads if cause in _causes(read)]
        if cause in in_every_read:
            yield from _all_failed(trace, cause, reads)
        elif len(clean) < _FEWEST_CLEAN:
            yield Blind(_NAME, f"nearly every read swallows a {cause[0]}, so none shows what is usual")
        elif replaced := _by_another_index(failed, clean) or _by_a_constant(failed, clean) or _by_a_copy(failed, clean):
            yield _fact(trace, cause, replaced, len(reads))
    yield Held(_NAME, part_of([trace]))


def _causes(read: Read) -> dict[Cause, Swallowed]:
    return {(each.kind, each.raised_at): each for each in reversed(read.swallowed)}


def _fact(trace: Trace, cause: Cause, replaced: Replaced, reads: int) -> Violated:
    read, instead = replaced[0]
    error = _causes(read)[cause]
    witness = [
        f"{_name(read)}: {error.kind}: {error.message}".removesuffix(": "),
        f"raised at {error.raised_at}",
        f"in its place came {instead}",
    ]
    message = f"{len(replaced)} of {counted(reads, 'sample')} failed to load, and something else came instead."
    return Violated(_NAME, message, [trace], witness, site=error.caught_at)


def _name(read: Read) -> str:
    return "a sample" if read.index is None else f"sample {read.index}"


def _constant(read: Read, path: str) -> str:
    return f"the constant {read.shown.get(path, read.fields[path])}{f' in field {path!r}' if path else ''}"


def _by_another_index(failed: Sequence[Read], clean: Sequence[Read]) -> Replaced:
    variables = dict.fromkeys(name for read in failed for name, other in read.variables.items() if other is not None)
    for name in variables:
        usual = [read.variables[name] is not None for read in clean if name in read.variables]
        strayed = [read for read in failed if read.variables.get(name) is not None]
        # Some reads load a second sample on purpose, as a mosaic does.
        is_the_index = len(usual) >= _FEWEST_CLEAN and 2 * sum(usual) < len(usual)
        if is_the_index and chance.too_many(len(strayed), len(failed), sum(usual) / len(usual), len(variables)):
            return [(read, f"sample {read.variables[name]}") for read in strayed]
    return []


def _telling_fields(clean: Sequence[Read]) -> Iterator[str]:
    for path in clean[0].fields:
        if 2 * len({read.fields.get(path) for read in clean}) > len(clean):
            yield path


def _by_a_constant(failed: Sequence[Read], clean: Sequence[Read]) -> Replaced:
    """A retry may have saved some of the failed reads."""
    # A sample that is None has one field with no name, in place of its usual ones.
    for path in (*_telling_fields(clean), *([] if "" in clean[0].fields else [""])):
        usual = {read.fields.get(path) for read in clean}
        is_never_blank = not any(path in read.blank for read in clean)
        unusual = [read for read in failed if path in read.fields and read.fields[path] not in usual]
        # A sampler may ask for one sample several times.
        shared = Counter(digest for digest, _ in {(read.fields[path], _which(read)) for read in unusual})
        constant = [
            read for read in unusual if shared[read.fields[path]] > 1 or (is_never_blank and path in read.blank)
        ]
        if constant and len({read.fields[path] for read in constant}) <= max(1, len(constant) // 4):
            return [(read, _constant(read, path)) for read in constant]
    return []


def _which(read: Read) -> int:
    return read.time if read.index is None else read.index


def _by_a_copy(failed: Sequence[Read], clean: Sequence[Read]) -> Replaced:
    """Only an earlier read counts, since the reads that a cache miss serves come after it."""
    for path in _telling_fields(clean):
        sources = {read.fields.get(path): read for read in reversed(clean)}
        if len(sources) < len({_which(read) for read in clean}):
            continue
        found = [(read, sources.get(read.fields.get(path))) for read in failed]
        copies = [(read, one) for read, one in found if one and one.time < read.time and _which(one) != _which(read)]
        if 2 * len(copies) > len(failed):
            return [(read, f"a copy of {_name(source)}") for read, source in copies]
    return []


def _all_failed(trace: Trace, cause: Cause, reads: Sequence[Read]) -> Statements:
    """With no read to compare with, only samples that hold next to nothing are known to be wrong."""
    blank = [path for path in reads[0].blank if len({read.fields.get(path) for read in reads}) == 1]
    if blank and len(reads) >= _FEWEST_CLEAN and not list(_telling_fields(reads)):
        yield _fact(trace, cause, [(read, _constant(read, blank[0])) for read in reads], len(reads))
    elif blank:
        yield Blind(_NAME, f"every read swallows a {cause[0]}, and field {blank[0]!r} is a constant in all")
