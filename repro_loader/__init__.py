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
        fuzz,
        record,
    )
    from repro_loader.errors import CheckFailed, HarnessError, NotChecked, ReproLoaderError, UsageError
    from repro_loader.report.model import Finding, Report
    from repro_loader.scenario.env import Env
    from repro_loader.scenario.scenario import Scenario
    from repro_loader.scenario.section import section
    from repro_loader.trace.trace import Trace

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
    "fuzz",
    "record",
    "section",
]

# The lightest first: production code imports `section`, and must not pay for the harness.
_HOMES = ("errors", "scenario.section", "scenario.scenario", "scenario.env", "trace.trace", "report.model", "api")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if value := vars(import_module(f"{__name__}.{home}")).get(name):
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
