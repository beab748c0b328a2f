"""Where a simulated tensor lies. Its data is on the CPU, and a mark on its storage says where it would be."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from repro_loader.recording.callsite import origin

CURRENT = -1  # in place of a device's index
PINNED = -2
_MARK = "_simulated_place"  # on a storage, so that views share it
_SIMULATION = tuple(f"repro_loader.{name}" for name in ("patching", "recording.devices"))
_RELAYS = ("__torch_function__", "handle_torch_function")


def _storage_of(tensor: Any) -> Any:
    """A wrapper, such as a distributed tensor, is where the tensor in it is."""
    while type(tensor) is not torch.Tensor and hasattr(type(tensor), "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage()


def place_of(value: Any) -> int | None:
    """Return the index of its device, or `PINNED`, or None for ordinary memory."""
    try:
        return getattr(_storage_of(value), _MARK, None) if isinstance(value, torch.Tensor) else None
    except (RuntimeError, ValueError):  # Sparse, batched and lazy tensors have no storage.
        return None


def device_of(values: Iterable[Any]) -> int | None:
    """Return the first device that one of these is on. A function such as `stack` takes its tensors in a list."""
    for value in values:
        place = place_of(value[0] if type(value) in (list, tuple) and value else value)
        if place is not None and place != PINNED:
            return place
    return None


def put(tensor: torch.Tensor, place: int | None) -> None:
    with suppress(RuntimeError, ValueError):
        setattr(_storage_of(tensor), _MARK, place)


def cuda_index(device: Any) -> int | None:
    """Return the index that names a CUDA device, which may be `CURRENT`, or None for any other kind of value."""
    if isinstance(device, str) and device.startswith("cuda"):
        return int(device.partition(":")[2] or CURRENT)
    if isinstance(device, torch.device) and device.type == "cuda":
        return CURRENT if device.index is None else device.index
    return int(device) if type(device) is int or isinstance(device, np.integer) else None


def on_the_cpu(device: Any) -> Any:
    return device if cuda_index(device) is None else "cpu"


def is_asked_from_outside() -> bool:
    """Tell whether the caller is the user's code or a library, who are told of a device.

    torch is told the truth, since it would choose kernels that are not here. So is the harness.
    """
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in _RELAYS or frame.f_globals.get("__name__", "").startswith(_SIMULATION):
        frame = frame.f_back
    return origin(frame.f_code.co_filename) in ("user", "library")
