"""Check the arguments of this package's classes."""

from __future__ import annotations

from repro_loader.errors import UsageError
from repro_loader.scenario.parsing import whole


def checked_whole(name: str, value: int, lowest: int, highest: int) -> int:
    try:
        return int(whole(lowest, highest)(value))
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
