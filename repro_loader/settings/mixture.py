"""The `mixture` option: the shares that sources or classes should have."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

# The weight of each value of one field, or of each member of a ConcatDataset.
Mixture = dict[str, dict[str, float]] | tuple[float, ...]

_FORMS = 'FIELD:NAME=WEIGHT,... or WEIGHT,..., or in Python {"field": {"name": weight}} or a list of weights'


def parse_mixture(value: Any) -> Mixture:
    if isinstance(value, str):
        value = _from_text(value)
    if isinstance(value, Mapping) and len(value) == 1 and isinstance(named := next(iter(value.values())), Mapping):
        return {str(next(iter(value))).strip(): _weights({str(name): weight for name, weight in named.items()})}
    if isinstance(value, (list, tuple)):
        return tuple(_weights({f"member {number}": weight for number, weight in enumerate(value)}).values())
    raise ValueError(f"expected {_FORMS}, got {value!r}")


def _from_text(text: str) -> Any:
    if "=" not in text:
        return [part for part in text.split(",") if part.strip()]
    field, colon, rest = text.partition(":")
    pairs = [part.rpartition("=") for part in rest.split(",") if part.strip()]
    weights = {name.strip(): weight for name, _, weight in pairs}
    if not (colon and field.strip()) or "" in weights:
        raise ValueError(f"expected {_FORMS}, got {text!r}")
    if len(weights) < len(pairs):
        raise ValueError(f"a name comes twice in {text!r}")
    return {field: weights}


def _weights(given: dict[str, Any]) -> dict[str, float]:
    weights = {}
    for name, weight in given.items():
        try:
            weights[name] = float(weight)
        except (TypeError, ValueError):
            weights[name] = math.nan
        if isinstance(weight, bool) or not 0 <= weights[name] < math.inf:
            raise ValueError(f"the weight of {name} must be a number that is at least 0, got {weight!r}")
    if not any(weights.values()):
        raise ValueError("some weight must be above 0")
    return weights


def shares_of(mixture: Mixture) -> tuple[str | None, dict[str, float]]:
    """Return the field, or None for a ConcatDataset, and shares that sum to 1."""
    if isinstance(mixture, dict):
        field, weights = next(iter(mixture.items()))
        return field, {name: weight / sum(weights.values()) for name, weight in weights.items()}
    return None, {str(number): weight / sum(mixture) for number, weight in enumerate(mixture)}
