"""Simulated CUDA devices: each thread has a current device, and all data stays on the CPU."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from repro_loader.probes.patching import Patches

_FILLED = ("empty", "full", "ones", "rand", "randn", "zeros")
FACTORIES = (*_FILLED, *(f"{name}_like" for name in _FILLED), "arange", "as_tensor", "randint", "randperm", "tensor")

_PLACE = "_simulated_place"  # on a storage, so that views share it: "pinned" or "cuda"
_thread = threading.local()


def cuda_index(device: Any) -> int | None:
    """Return the index that names a CUDA device, -1 for the current one, or None for any other kind of value."""
    if isinstance(device, str) and device.startswith("cuda"):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cuda":
        return -1 if device.index is None else device.index
    return device if type(device) is int else None


def current_device() -> int:
    return getattr(_thread, "device", 0)  # as on CUDA, a new thread starts on device 0


def place_of(tensor: torch.Tensor) -> str | None:
    return getattr(tensor.untyped_storage(), _PLACE, None) if tensor.layout == torch.strided else None


def _placed(tensor: torch.Tensor, place: str) -> torch.Tensor:
    if place_of(tensor) != place and tensor.layout == torch.strided:
        tensor = tensor.clone()
        setattr(tensor.untyped_storage(), _PLACE, place)
    return tensor


class _Stream:
    """Work is done at once on the CPU, so streams and events have nothing to wait for."""

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        index = cuda_index(device)
        self.device_index = current_device() if index in (None, -1) else index
        self.device = torch.device("cuda", self.device_index)

    def __enter__(self) -> _Stream:
        self._outer, _thread.device = current_device(), self.device_index
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.device = self._outer

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Any = None) -> Any:
        return event or _Stream()

    def synchronize(self, *others: Any) -> None:
        return None

    wait = wait_stream = wait_event = record = synchronize


class _Selected(_Stream):
    """Stands in for `torch.cuda.device`, which selects a device for a block."""


def _to(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and cuda_index(args[0]) is not None:
        return _placed(original(tensor, "cpu", *args[1:], **kwargs), "cuda")
    if cuda_index(kwargs.get("device")) is not None:
        return _placed(original(tensor, *args, **{**kwargs, "device": "cpu"}), "cuda")
    return original(tensor, *args, **kwargs)


def _create(original: Any, *args: Any, **kwargs: Any) -> Any:
    if cuda_index(kwargs.get("device")) is not None:
        return _placed(original(*args, **{**kwargs, "device": "cpu"}), "cuda")
    return (
        _placed(original(*args, **kwargs), "pinned") if kwargs.pop("pin_memory", False) else original(*args, **kwargs)
    )


def _own_copy(function: Any) -> Any:
    """torch.compile's tables need each name to stand for a function of its own."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _replicate(
    original: Any, wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, **rest: Any
) -> None:
    """DistributedDataParallel refuses device ids for parameters that are really on the CPU."""
    original(wrapper, module, **rest)


@contextmanager
def simulating_devices(count: int) -> Iterator[None]:
    visible_at_start = os.environ.get("CUDA_VISIBLE_DEVICES")

    def device_count() -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return count if visible in (None, visible_at_start) else len(list(filter(None, str(visible).split(","))))

    def set_device(device: Any) -> None:
        index = cuda_index(device)
        if index is None or index >= device_count():
            raise RuntimeError(f"CUDA error: invalid device ordinal: {device!r}")
        if index >= 0:
            _thread.device = index

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    shared = {
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_stream": _Stream,
        **dict.fromkeys(("synchronize", "empty_cache", "set_stream"), nothing),
    }
    cuda = {
        "current_device": current_device,
        "set_device": set_device,
        "device": _Selected,
        **dict.fromkeys(("Stream", "Event", "default_stream"), _Stream),
        "stream": lambda stream: nullcontext() if stream is None else _Selected(stream.device),
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda device=None: "simulated device",
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("init", "set_rng_state", "set_rng_state_all", "manual_seed", "manual_seed_all"), nothing),
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        **dict.fromkeys(("current_device_index", "current_device_idx"), current_device),
        **dict.fromkeys(("set_device_index", "set_device_idx"), set_device),
        "device_index": _Selected,
    }
    tensor = {
        "pin_memory": lambda self, device=None: _placed(self, "pinned"),
        "is_pinned": lambda self, device=None: place_of(self) == "pinned",
        "cuda": lambda self, *args, **kwargs: _placed(self, "cuda"),
        "record_stream": nothing,
    }
    with Patches() as patches:
        for owner, table in (
            (torch.cuda, shared | cuda),
            (torch.accelerator, shared | accelerator),
            (torch.Tensor, tensor),
        ):
            for name, value in table.items():
                patches.set(owner, name, value if isinstance(value, type) else _own_copy(value))
        patches.wrap_class(torch, "Stream", lambda real, *args, **kwargs: _Stream(*args, **kwargs), _Stream)
        patches.wrap_class(torch, "Event", lambda real, *args, **kwargs: _Stream(), _Stream)
        patches.wrap(torch.Tensor, "to", _to)
        patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate)
        for name in FACTORIES:
            patches.wrap(torch, name, _create)
        yield
