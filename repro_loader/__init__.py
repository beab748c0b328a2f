"""Find the silent bugs of PyTorch data loading. Names are imported on first use, so importing this costs nothing."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro_loader.api import (
        assert_deterministic,
        assert_disjoint,
        assert_exclusive,
        assert_pinned,
        assert_sharded,
        attach,
        check,
        diff,
        fuzz,
        record,
        save_recording,
        show,
    )
    from repro_loader.errors import HarnessError, ReproLoaderError, UsageError
    from repro_loader.history.trace import Trace
    from repro_loader.report.finding import Finding
    from repro_loader.report.model import CheckFailed, NotChecked, Report
    from repro_loader.settings.env import Env
    from repro_loader.settings.scenario import Scenario
    from repro_loader.settings.section import section

__all__ = [
    "CheckFailed",
    "Env",
    "Finding",
    "HarnessError",
    "NotChecked",
    "Report",
    "ReproLoaderError",
    "Scenario",
    "Trace",
    "UsageError",
    "assert_deterministic",
    "assert_disjoint",
    "assert_exclusive",
    "assert_pinned",
    "assert_sharded",
    "attach",
    "check",
    "diff",
    "fuzz",
    "record",
    "save_recording",
    "section",
    "show",
]

# The lightest first: production code imports `section`, and must not pay for the harness.
_HOMES = (
    "errors",
    "settings.section",
    "settings.scenario",
    "settings.env",
    "history.trace",
    "report.finding",
    "report.model",
    "api",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if value := vars(import_module(f"{__name__}.{home}")).get(name):
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
