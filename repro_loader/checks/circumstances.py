"""What makes a fact less grave than its name says."""

from __future__ import annotations

from typing import Literal, NamedTuple

Severity = Literal["note", "warning", "error"]


class Circumstance(NamedTuple):
    severity: Severity
    findings: tuple[str, ...]  # those that it can apply to; empty for any
    condition: str  # completes "a warning if", in the docs
    remark: str  # tells the user why, in a report


CIRCUMSTANCES = {
    "textbook": Circumstance(
        "note",
        ("worker-count-dependent", "world-size-dependent", "duplicate-randomness"),
        "the draws come from the global generators, as torch seeds them in workers and the harness in ranks",
        "Augmentation draws from the global generators, so it changes with the worker and rank count, and ranks "
        "that are seeded alike share its streams. That is torch's usual recipe; "
        "repro_loader.reference.SeededDataset avoids it.",
    ),
    "habit": Circumstance(
        "note",
        ("nondeterministic",),
        "later epochs change only after an early `break` or a stray `next()`",
        "Later epochs depend on how much of the first was read; repro_loader.reference.FixedWorkerLoader avoids that.",
    ),
    "worker-order": Circumstance(
        "note",
        ("worker-count-dependent",),
        "only the order of the samples changes",
        "The order of samples changes with the worker count; their content does not.",
    ),
    "rank-order": Circumstance(
        "note",
        ("world-size-dependent",),
        "only the order of the samples changes",
        "The order of samples changes with the rank count; their content does not.",
    ),
    "needs-same-seeding": Circumstance(
        "warning",
        (),
        "it goes away with all ranks seeded alike, and you did not choose `seeding`",
        'It goes away if all ranks are seeded alike; if yours are, pass seeding="same".',
    ),
    "needs-per-rank-seeding": Circumstance(
        "warning",
        (),
        "it goes away with ranks seeded apart, and you did not choose `seeding`",
        'It goes away if each rank is seeded with seed + rank; if yours are, pass seeding="per-rank".',
    ),
    "ranks-seeded-alike": Circumstance(
        "warning",
        ("duplicate-randomness",),
        "only ranks share a stream, from equal seeds of yours",
        "The pipeline's own code gives the ranks equal seeds.",
    ),
    "directory-order": Circumstance(
        "warning",
        ("nondeterministic",),
        "the only source is the order of a directory listing",
        "On one disk it repeats.",
    ),
    "out-of-order": Circumstance(
        "warning",
        ("timing-dependent",),
        "the loader has `in_order=False`",
        "The loader asks for this with in_order=False.",
    ),
    "shuffled-once": Circumstance(
        "warning",
        ("repeated-epoch",),
        "the data is shuffled once, when it is built",
        "That is harmless for evaluation; training usually wants a new order each epoch.",
    ),
    "fixed-noise": Circumstance(
        "warning",
        ("repeated-epoch",),
        "the order is unshuffled and the noise depends on the index alone",
        "That is right for an evaluation set, and wrong for training.",
    ),
    "discovered": Circumstance(
        "warning",
        ("unpicklable",),
        "the loader was discovered in a test, not handed to a check",
        "This matters only if the loader is ever used with spawned workers.",
    ),
    "unseen-lock": Circumstance(
        "warning",
        ("lock-not-shared",),
        "no lock was seen, yet a forced stall gave no overlap",
        "It may be a kind of lock that cannot be observed.",
    ),
    "partial-batches": Circumstance(
        "warning",
        ("wrong-length",),
        "a stream's one partial batch per worker explains the difference",
        "Each worker ends on a partial batch of its own, which len() does not count.",
    ),
    "exact-coverage": Circumstance(
        "warning",
        ("uneven-ranks",),
        'you asked for `coverage="exact"`',
        "Exact coverage cannot avoid this, so keep collectives out of that loop.",
    ),
    "same-tail": Circumstance(
        "warning",
        ("missing-samples",),
        "a shuffled pipeline drops the same tail in every epoch",
        "Shuffle before cutting the tail off.",
    ),
    "re-augmented": Circumstance(
        "warning",
        ("resume-mismatch",),
        "the right samples arrive, with other augmentation",
        "The state does not cover the random generators.",
    ),
    "empty-pass": Circumstance(
        "warning",
        ("resume-mismatch",),
        "a resume at the end of an epoch gives one empty pass",
        "A loop over epochs would skip one.",
    ),
    "library-state": Circumstance(
        "warning",
        ("resume-mismatch",),
        "the state is that of a library's dataset or sampler",
        "The state belongs to a library's dataset or sampler; this matters only if you save it.",
    ),
}
