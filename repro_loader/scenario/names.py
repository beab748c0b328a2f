"""The names of the findings, in the order of reports, grouped by the family of checks that raises them."""

from __future__ import annotations

FAMILIES = {
    "failures": ("unpicklable", "crash", "hang"),
    "determinism": (
        "nondeterministic",
        "timing-dependent",
        "start-method-dependent",
        "worker-count-dependent",
        "world-size-dependent",
    ),
    "randomness": ("duplicate-randomness", "repeated-epoch", "seed-ignored", "global-rng-clobbered"),
    "coverage": ("shard-overlap", "missing-samples", "uneven-ranks", "replica-mismatch", "wrong-length"),
    "locks": ("lock-overlap", "lock-not-shared", "lock-order"),
    "devices": ("wrong-pin-device", "not-pinned", "cuda-in-worker"),
    "state": ("mutated-source", "reused-buffer", "shared-handle"),
    "resume": ("resume-mismatch",),
    "resources": ("leak", "memory-per-worker"),
}

FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names}
