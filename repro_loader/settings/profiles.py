"""How much each profile explores."""

from __future__ import annotations

from dataclasses import dataclass

# Ranks and workers alive at once, unless the user asks for a bigger scenario.
USUAL_PROCESSES = 16
# An epoch with more samples than this is long: only its first batches are watched in detail.
DETAILED_SAMPLES = 4096


@dataclass(frozen=True)
class Profile:
    ranks: tuple[int, ...]
    workers: tuple[int, ...]
    start: tuple[str, ...]
    epochs: int
    delay_variants: int
    thorough: bool  # also vary the seed, the seeding, the nodes, the hash seed and the directory order
    every_resume_point: bool = False
    joins_variations: bool = True  # in a few runs, which are split only if they show something


PROFILES = {
    "quick": Profile((1, 2), (0, 2), ("fork",), epochs=2, delay_variants=1, thorough=False),
    "standard": Profile((1, 2, 3), (0, 1, 2, 3), ("fork", "spawn"), epochs=2, delay_variants=1, thorough=True),
    "deep": Profile(
        (1, 2, 3, 4, 8),
        (0, 1, 2, 3, 4, 8),
        ("fork", "spawn", "forkserver"),
        epochs=3,
        delay_variants=3,
        thorough=True,
        every_resume_point=True,
        joins_variations=False,
    ),
}
