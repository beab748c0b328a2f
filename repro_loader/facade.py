"""All that the pytest plugin may use beside the public interface. It gets reports, and never traces or statements.

Names are imported on first use, so an idle plugin costs nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro_loader.discovery.capture import Capture, capture, outermost
    from repro_loader.discovery.copies import Construction
    from repro_loader.discovery.examination import CannotRun, examine, obstacle
    from repro_loader.discovery.first_pass import Passes
    from repro_loader.discovery.stand_ins import StandIns
    from repro_loader.discovery.watching import Watcher
    from repro_loader.launch.targets.job import name_of
    from repro_loader.recording.callsite import origin
    from repro_loader.report.annotations import annotations_of, are_annotations_wanted
    from repro_loader.report.destination import Destination
    from repro_loader.report.finding import finding_lines, replay_line
    from repro_loader.report.lines import plain, wrapped
    from repro_loader.report.page.rendering import Part, body_of, page_of_parts
    from repro_loader.report.text import is_unchecked, unmet_lines
    from repro_loader.sandbox.real_folders import sharing_folders
    from repro_loader.search.replaying import replay
    from repro_loader.settings.config import Target, find_config, read_config, read_targets
    from repro_loader.settings.grid import scenarios_of
    from repro_loader.settings.options import Options, flags
    from repro_loader.settings.platform import START_METHODS, usable_cores
    from repro_loader.settings.token import Replay, command_for
    from repro_loader.testing._runs import record_on_devices, run_on_ranks
    from repro_loader.testing._snapshot_file import Snapshot
    from repro_loader.testing._snapshots import Recording
    from repro_loader.wording import counted

__all__ = [
    "START_METHODS", "CannotRun", "Capture", "Construction", "Destination", "Options", "Part", "Passes", "Recording",
    "Replay", "Snapshot", "StandIns", "Target", "Watcher", "annotations_of", "are_annotations_wanted", "body_of",
    "capture", "command_for", "counted", "examine", "find_config", "finding_lines", "flags", "is_unchecked", "name_of",
    "obstacle", "origin", "outermost", "page_of_parts", "plain", "read_config", "read_targets", "record_on_devices",
    "replay", "replay_line", "run_on_ranks", "scenarios_of", "sharing_folders", "unmet_lines", "usable_cores",
    "wrapped",
]  # fmt: skip

_HOMES = {
    "discovery.capture": "Capture capture outermost",
    "discovery.copies": "Construction",
    "discovery.first_pass": "Passes",
    "discovery.examination": "CannotRun examine obstacle",
    "discovery.stand_ins": "StandIns",
    "discovery.watching": "Watcher",
    "launch.targets.job": "name_of",
    "search.replaying": "replay",
    "recording.callsite": "origin",
    "report.annotations": "annotations_of are_annotations_wanted",
    "report.destination": "Destination",
    "report.page.rendering": "Part body_of page_of_parts",
    "report.finding": "finding_lines replay_line",
    "report.lines": "plain wrapped",
    "report.text": "is_unchecked unmet_lines",
    "sandbox.real_folders": "sharing_folders",
    "settings.config": "Target find_config read_config read_targets",
    "settings.grid": "scenarios_of",
    "settings.options": "Options flags",
    "settings.platform": "START_METHODS usable_cores",
    "settings.token": "Replay command_for",
    "testing._runs": "record_on_devices run_on_ranks",
    "testing._snapshot_file": "Snapshot",
    "testing._snapshots": "Recording",
    "wording": "counted",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"repro_loader.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
