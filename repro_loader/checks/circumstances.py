"""The circumstances that several families of checks share."""

from __future__ import annotations

from repro_loader.checks.outcomes import Circumstance

SEED_EACH_SAMPLE = "Seed each sample's randomness from the seed, the epoch and the index"

TEXTBOOK = Circumstance(
    "note",
    condition="the draws come from the global generators, with only the seeds that torch and the harness give them",
    remark="Augmentation draws from the global generators, so it changes with the worker and rank count, and ranks "
    "that are seeded alike share its streams. That is torch's usual recipe; "
    "repro_loader.reference.SeededDataset avoids it.",
)
NEEDS_SEEDING = {
    "same": Circumstance(
        "warning",
        condition="it goes away with all ranks seeded alike, and you did not choose `seeding`",
        remark='It goes away if all ranks are seeded alike; if yours are, pass seeding="same".',
    ),
    "per-rank": Circumstance(
        "warning",
        condition="it goes away with ranks seeded apart, and you did not choose `seeding`",
        remark='It goes away if each rank is seeded with seed + rank; if yours are, pass seeding="per-rank".',
    ),
}
ON_SEVERAL_NODES = Circumstance(
    "warning",
    condition="it shows only on several nodes, and you did not choose `nodes`",
    remark="It shows only on several nodes; if you train on several, pass nodes=2.",
)
AT_OTHER_WORKER_COUNTS = Circumstance(
    "warning",
    condition="it shows only at worker counts that a script does not use, and you did not choose `workers`",
    remark="It does not show at the script's own worker count.",
)
OF_ANY_FINDING = (*NEEDS_SEEDING.values(), ON_SEVERAL_NODES, AT_OTHER_WORKER_COUNTS)
FEW_IN_COMMON = Circumstance(
    "warning",
    condition="under 5% of a script's validation samples equal training samples",
    remark="So few may be samples that the data itself holds twice.",
)
