"""A run that resumes has several segments, each in fresh processes. This module saves and restores between them."""

from __future__ import annotations

import inspect
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from repro_loader.settings.perturbations import BETWEEN_EPOCHS, Position, ResumeOn
from repro_loader.settings.scenario import Scenario


@dataclass(frozen=True)
class Segment:
    number: int
    scenario: Scenario  # with this segment's rank and worker counts
    saved_at: Position | None
    stop_at: Position | None

    @property
    def start(self) -> Position:
        epoch, batch = self.saved_at or (0, 0)
        return Position(epoch + 1, 0) if batch == BETWEEN_EPOCHS else Position(epoch, batch)

    def save(self, folder: Path, rank: int, parts: list[Any], samples: int) -> None:
        # A sampler runs ahead of the loop, so one that asks is told how much was really consumed.
        asks = ["consumed" in inspect.signature(part.state_dict).parameters for part in parts]
        states = [
            part.state_dict(**{"consumed": samples} if ask else {}) for part, ask in zip(parts, asks, strict=True)
        ]
        (folder / f"state-{self.number}-{rank}").write_bytes(cloudpickle.dumps(states))

    def restore(self, folder: Path, rank: int, parts: list[Any]) -> None:
        own = folder / f"state-{self.number - 1}-{rank}"
        saved = own if own.exists() else folder / f"state-{self.number - 1}-0"  # there are more ranks now
        for part, state in zip(parts, pickle.loads(saved.read_bytes()), strict=True):
            part.load_state_dict(state)


def segments_of(scenario: Scenario) -> list[Segment]:
    points = [None, *scenario.resume_points, None]
    scenarios = [scenario] * (len(points) - 1)
    if counts := scenario.get(ResumeOn):
        scenarios[-1] = scenario.but(ranks=counts.ranks, workers=counts.workers)
    return [Segment(number, each, points[number], points[number + 1]) for number, each in enumerate(scenarios)]
