"""The names of the findings, by family and in the order of reports.

Options and tokens are checked against them, which must cost an idle pytest plugin nothing. So they stand apart from the
checks, and the registry of those holds the two together.
"""

from repro_loader.settings.parsing import one_of

FAMILIES = {
    "failures": ("unpicklable", "crash", "hang", "broken-invariant"),
    "determinism": (
        "nondeterministic",
        "timing-dependent",
        "start-method-dependent",
        "worker-count-dependent",
        "world-size-dependent",
    ),
    "randomness": ("duplicate-randomness", "repeated-epoch", "seed-ignored", "global-rng-clobbered"),
    "coverage": (
        "shard-overlap",
        "missing-samples",
        "skewed-mixture",
        "uneven-ranks",
        "replica-mismatch",
        "wrong-length",
    ),
    "quality": ("unpaired-augmentation", "misaligned-batch", "weak-shuffle", "substituted-sample", "dominant-sample"),
    "supervision": (
        "wrong-label-shift",
        "loss-on-padding",
        "end-never-trained",
        "nothing-to-learn",
        "doubled-special-token",
        "attention-crosses-documents",
        "dropped-field",
        "ungathered-evaluation",
    ),
    "locks": ("lock-overlap", "lock-not-shared", "lock-order"),
    "devices": ("wrong-pin-device", "not-pinned", "cuda-in-worker"),
    "state": ("mutated-source", "reused-buffer", "shared-handle"),
    "resume": ("resume-mismatch",),
    "resources": ("leak", "memory-per-worker"),
}
FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names}

OVERLAP, MISSING = "shard-overlap", "missing-samples"
BY_COUNT = ("worker-count-dependent", "world-size-dependent")
# These say that two runs differ, and so may follow from any fault that makes them.
DIFFERENCES = (*FAMILIES["determinism"], "resume-mismatch", "replica-mismatch")

finding_name = one_of(FAMILY_OF)
finding_or_family_name = one_of([*FAMILIES, *FAMILY_OF])
