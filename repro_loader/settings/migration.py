"""Read the scenarios of tokens and reports that name their perturbations in `experiment` and `joined`."""

from __future__ import annotations

from typing import Any

_KEYS: dict[str, tuple[str, Any]] = {
    "scout": ("scout", True),
    "devices": ("give_devices", True),
    "no-devices": ("hide_devices", True),
    "listings": ("reverse_listings", True),
    "reread": ("read_twice", True),
    "pickle": ("try_pickling", True),
    "sources": ("watch_inputs", True),
    "leaks": ("count_resources", False),
    "rebuilds": ("count_resources", True),
    "restart": ("watch_checkpoints", True),
    "source": ("read_source", True),
    "mixture": ("extend", "shares"),
    "more-epochs": ("extend", "epochs"),
    "closeup": ("follow_samples", True),
    "group": ("join", False),
}
_RESEEDING = {"nudge": "epoch", "late-nudge": "drawn"}


def without_experiment_names(stored: dict[str, Any]) -> dict[str, Any]:
    values = dict(stored)
    experiment, joined, generator = values.pop("experiment", ""), values.pop("joined", []), values.pop("generator", "")
    for name in filter(None, [experiment, *joined]):
        key, value = ("reseed", [generator, _RESEEDING[name]]) if name in _RESEEDING else _KEYS[name]
        values[key] = value
    if joined and not experiment:
        values["join"] = True
    if "linger" in values:
        values["extra_passes"] = values.pop("linger")
    return values
