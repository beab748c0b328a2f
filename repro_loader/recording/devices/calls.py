"""See the torch calls that concern a device or pin memory, in every thread, without replacing torch's functions.

torch and torchvision look those functions up by identity, so a wrapper would break TorchScript, `torch.device` blocks
and tensor subclasses. A `TorchFunctionMode` leaves them as they are.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from repro_loader.patching import Patches
from repro_loader.recording.torch_private import PARSE_TO

COPIES = (torch.Tensor.to, torch.Tensor.cuda)
# The place of the device among the positional arguments.
_DEVICE_PLACES: dict[Any, int] = {**dict.fromkeys(COPIES, 1), PARSE_TO: 0, torch.device: 0}
_WATCHED = {*_DEVICE_PLACES, torch.Tensor.pin_memory, torch.Tensor.is_pinned, torch.Tensor.record_stream}
_ABOUT_THE_SHAPE = ("__get__", "__len__", "__hash__", "size", "dim", "numel", "untyped_storage", "is_pinned")
CURRENT = -1  # in place of a device's index
PLACE = "_simulated_place"  # on a storage, so that views share it
PINNED, ON_A_DEVICE = "pinned", "cuda"


def place_of(value: Any) -> str | None:
    """Return where a simulated tensor lies, unless that is ordinary memory."""
    try:
        return getattr(value.untyped_storage(), PLACE, None) if isinstance(value, torch.Tensor) else None
    except RuntimeError:  # Sparse and batched tensors have no storage.
        return None


def _begins_on_a_device(args: Sequence[Any]) -> bool:
    """A function such as `stack` takes its tensors in a list."""
    if args and type(args[0]) in (list, tuple):
        args = args[0]
    return bool(args) and place_of(args[0]) == ON_A_DEVICE


def cuda_index(device: Any) -> int | None:
    """Return the index that names a CUDA device, which may be `CURRENT`, or None for any other kind of value."""
    if isinstance(device, str) and device.startswith("cuda"):
        return int(device.partition(":")[2] or CURRENT)
    if isinstance(device, torch.device) and device.type == "cuda":
        return CURRENT if device.index is None else device.index
    return device if type(device) is int else None


@dataclass
class Call:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def _place(self) -> int | None:
        place = _DEVICE_PLACES.get(self.function)
        return place if place is not None and place < len(self.args) and "device" not in self.kwargs else None

    @property
    def device(self) -> int | None:
        """The CUDA device that the call names, if any."""
        index = cuda_index(self.kwargs.get("device") if self._place is None else self.args[self._place])
        return CURRENT if index is None and self.function is torch.Tensor.cuda else index

    @property
    def pins(self) -> bool:
        return self.function is torch.Tensor.pin_memory or bool(self.kwargs.get("pin_memory"))

    @property
    def is_on_a_device(self) -> bool:
        """Whether its first tensor is on a simulated device."""
        return _begins_on_a_device(self.args)

    @property
    def reads_values(self) -> bool:
        return getattr(self.function, "__name__", "") not in _ABOUT_THE_SHAPE

    def on(self, device: Any) -> Call:
        """Return the same call with another device."""
        if (place := self._place) is None:
            return Call(self.function, self.args, {**self.kwargs, "device": device})
        return Call(self.function, (*self.args[:place], device, *self.args[place + 1 :]), self.kwargs)


_observers: list[Callable[[Call], None]] = []
_performers: list[Callable[[Call], Any]] = []


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_watched = func in _WATCHED or "device" in kwargs or "pin_memory" in kwargs
        if not is_watched and not _begins_on_a_device(args):
            return func(*args, **kwargs)
        call = Call(func, args, kwargs)
        for observe in _observers:
            observe(call)
        return _performers[-1](call) if _performers else call.run()


def _start_thread(original: Any, thread: threading.Thread) -> None:
    with _Mode():  # A mode holds only in the thread that entered it.
        original(thread)


@contextmanager
def _registered(handlers: list[Any], handler: Callable[[Call], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if not _observers and not _performers:
            stack.enter_context(_Mode())
            stack.enter_context(Patches()).wrap(threading.Thread, "_bootstrap_inner", _start_thread)
        handlers.append(handler)
        stack.callback(handlers.remove, handler)
        yield


def observing(observe: Callable[[Call], None]) -> Any:
    """Return a context manager in which `observe` sees each such call before it is made."""
    return _registered(_observers, observe)


def performing(perform: Callable[[Call], Any]) -> Any:
    """Return a context manager in which `perform` makes each such call."""
    return _registered(_performers, perform)
