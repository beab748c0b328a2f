"""Which device each rank of a run pinned on."""

from __future__ import annotations

from dataclasses import dataclass

from repro_loader.history.events import Devices, DeviceUse
from repro_loader.history.trace import Trace


@dataclass
class DeviceRow:
    rank: int
    own: int
    used: int
    doings: list[str]
    wrong: bool


def device_rows(trace: Trace) -> list[DeviceRow]:
    own = {event.rank: event.own for event in trace.of(Devices)}
    doings: dict[tuple[int, int], dict[str, None]] = {}
    for use in (use for use in trace.of(DeviceUse) if use.worker is None):
        thread = "the main thread" if use.thread == "MainThread" else f"thread {use.thread}"
        doings.setdefault((use.rank, use.device), {})[f"{use.action} in {thread}"] = None
    # Any one-to-one assignment is right, so a device other than the rank's own is wrong only if the check says so.
    faulty = "wrong-pin-device" in trace.findings
    return [
        DeviceRow(rank, own[rank], device, list(actions)[:4], faulty and device != own[rank])
        for (rank, device), actions in sorted(doings.items())
    ]


def are_simulated(trace: Trace) -> bool:
    return any(event.simulated for event in trace.of(Devices))
