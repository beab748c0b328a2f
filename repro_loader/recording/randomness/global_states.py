"""Record where a rank's global generators stand at each end of an epoch."""

from __future__ import annotations

from repro_loader.history.events import GlobalStates
from repro_loader.recording.context import emit, here
from repro_loader.recording.hooks import Probe
from repro_loader.recording.randomness import generator_kinds as kinds


class GlobalStateProbe(Probe):
    name = "global states"

    def epoch_begins(self) -> None:
        if here.scenario.ranks > 1:
            emit(GlobalStates({name: kinds.fingerprint(each) for name, each in kinds.global_generators().items()}))

    def epoch_ends(self, truncated: bool) -> None:
        self.epoch_begins()
