"""What a factory's keyword parameters can be, read from their annotations in a rank."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from repro_loader.errors import UsageError
from repro_loader.history.events import Parameters
from repro_loader.strategies import awkward_sizes

_USUAL_SPAN = 200  # for an int that has no bound on one side


def strategies_for(described: Parameters, given: dict[str, st.SearchStrategy[Any]]) -> dict[str, Any]:
    """Return `given`, or if that is empty a strategy for each parameter that is annotated with a drawable type."""
    if unknown := [name for name in given if name not in described.names and "**" not in described.names]:
        raise UsageError(f"the target has no parameter {unknown[0]!r}; it has {', '.join(described.names) or 'none'}")
    return given or {name: _strategy(name, shape) for name, shape in described.drawable.items()}


def _strategy(name: str, shape: dict[str, Any]) -> st.SearchStrategy[Any]:
    if "choices" in shape:
        return st.sampled_from(shape["choices"])
    step = shape.get("multiple_of", 1)
    # A size of 0 is seldom meant to work unless the annotation says so.
    lowest = shape.get("ge", min(1, shape.get("le", 1)))
    highest = shape.get("le", max(lowest - 1, 0) + _USUAL_SPAN)
    first, last = -(-lowest // step), highest // step
    if first > last:
        raise UsageError(f"no value of {name} lies within its bounds")
    return awkward_sizes(first, last).map(lambda multiple: multiple * step)
