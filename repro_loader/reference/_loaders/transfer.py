"""Getting a batch from the host to one device."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from .._arguments import mismatch


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    try:
        chosen = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(mismatch("device", device, "an available device")) from error
    if chosen is not None and chosen.type == "cpu":
        return chosen
    current = _current_device() or torch.device("cpu")
    if chosen is not None and chosen.type != current.type:
        raise ValueError(mismatch("device", device, "an available device"))
    return current if chosen is None or chosen.index is None else chosen


def _current_device() -> torch.device | None:
    """Return the accelerator that this thread has selected, if there is any."""
    if not hasattr(torch, "accelerator"):  # It came with torch 2.6.
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator and torch.device(accelerator.type, torch.accelerator.current_device_index())


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild ``value`` with ``function`` applied to its tensors, and to objects that have ``pin_memory``."""
    if callable(getattr(type(value), "pin_memory", None)):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        clone: Any = copy.copy(value)
        for key, item in items.items():
            clone[key] = item
        return clone
    if isinstance(value, list | tuple):
        members = [map_tensors(function, item) for item in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            # Frozen dataclasses refuse setattr.
            object.__setattr__(clone, field.name, map_tensors(function, getattr(value, field.name)))
        return clone
    return value


class Transfer:
    """``begin`` runs in the background thread, and ``finish`` in the consumer's."""

    def __init__(self, device: torch.device, to_device: bool) -> None:
        self._device = device
        self._to_device = to_device
        self._stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfer, (self._device, self._to_device)

    def enter_thread(self) -> None:
        if self._device.type in ("cpu", "mps"):
            return
        # The current device belongs to the thread. A new one starts on device 0, and pinning opens a context there.
        torch.get_device_module(self._device.type).set_device(self._device.index)
        # One stream for all epochs, since the allocator keeps a separate pool for each.
        if self._to_device and self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def begin(self, batch: Any) -> tuple[Any, torch.cuda.Event | None]:
        # MPS shares the host's memory and cannot pin.
        if self._device.type in ("cpu", "mps"):
            return batch, None
        batch = map_tensors(_pin, batch)
        if self._stream is None:
            return batch, None
        with torch.cuda.stream(self._stream):
            batch = map_tensors(self._copy_on_side_stream, batch)
        return batch, self._stream.record_event()

    def finish(self, batch: Any, copied: torch.cuda.Event | None) -> Any:
        if self._device.type == "cpu" or not self._to_device:
            return batch
        if copied is not None:
            torch.cuda.current_stream(self._device).wait_event(copied)
        return map_tensors(self._hand_over, batch)

    def _copy_on_side_stream(self, value: Any) -> Any:
        # Other objects are copied in finish(), as record_stream cannot reach the tensors inside them.
        return value.to(self._device, non_blocking=True) if _is_dense_host_tensor(value) else value

    def _hand_over(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided:
            # Or the allocator could give this memory to the next copy while the consumer's kernels still read it.
            value.record_stream(torch.cuda.current_stream(value.device))
        return value.to(self._device, non_blocking=self._device.type != "mps") if hasattr(value, "to") else value


def _is_dense_host_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not _is_dense_host_tensor(value):
        return value
    return value.pin_memory()
