"""Make a torch call on the CPU as a device would: where its result lies, what it draws from, and autocast."""

from __future__ import annotations

import functools
import re
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from repro_loader.history.values.fields import is_a
from repro_loader.recording import torch_private
from repro_loader.recording.devices.calls import COPIES, Call
from repro_loader.recording.devices.places import CURRENT, PINNED, device_of, is_asked_from_outside, place_of, put

_MAY_RETURN_THEIR_INPUT = (*COPIES, torch.as_tensor, torch.asarray)
_MAY_DRAW = re.compile(
    "rand|dropout|normal|uniform|bernoulli|nomial|poisson|exponential|cauchy|geometric|gamma|dirichlet|gumbel|rrelu|"
    "orthogonal|attention|rnn|lstm|gru"
)
_ATTEND = torch.nn.functional.scaled_dot_product_attention
_PRODUCTS = (torch.mm, torch.addmm, torch.bmm, torch.baddbmm)
_HALVES = (torch.float16, torch.bfloat16)
_ANSWERS: dict[Any, Any] = {
    torch.Tensor.device.__get__: functools.partial(torch.device, "cuda"),
    torch.Tensor.is_cuda.__get__: lambda index: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: lambda index: False,  # type: ignore[attr-defined]
    torch.Tensor.get_device: int,
}

selected = threading.local()


class CannotPin(RuntimeError):
    """A real device refuses this too, so it is no gap in the simulation."""


def current_device() -> int:
    return getattr(selected, "device", 0)  # as on CUDA, a new thread starts on device 0


def perform(generator: torch.Generator, call: Call) -> Any:
    """`generator` is the devices' own."""
    function, index, source = call.function, call.device, call.operands_device
    if function in _ANSWERS:
        return _ANSWERS[function](source) if is_asked_from_outside() else call.run()
    if function is torch.Tensor.is_pinned:
        return place_of(call.args[0]) == PINNED
    if call.pins:
        return _pin(call)
    if function in (torch.device, torch_private.PARSE_TO):  # A bare number needs an accelerator to mean anything.
        return call.run() if index is None else call.on("cuda" if index == CURRENT else f"cuda:{index}").run()
    if function is torch.Tensor.type and isinstance(kind := (*call.args, None)[1], str) and ".cuda." in kind:
        return _moved(call.args[0].type(kind.replace(".cuda.", ".")), current_device())
    if index is not None:
        result = call.args[0] if function is torch.Tensor.cuda else _run(call.on("cpu"), generator)
        index = current_device() if index == CURRENT else index
        return _moved(result, index) if function in _MAY_RETURN_THEIR_INPUT else _placed(result, index)
    if source is None:
        return call.run()
    if function is torch.Tensor.cpu or _names_a_device(call):
        return _moved(call.run(), None)
    if function in (torch.Tensor.to, torch.Tensor.type_as):  # The result goes where the last tensor is.
        return _moved(call.run(), device_of([each for each in call.args if isinstance(each, torch.Tensor)][-1:]))
    if function is torch.histc and not call.args[0].is_floating_point():  # Only a GPU counts whole numbers.
        return _placed(function(call.args[0].double(), *call.args[1:], **call.kwargs).to(call.args[0].dtype), source)
    result = _multiply_widely(call) if function in _PRODUCTS and "out_dtype" in call.kwargs else _run(call, generator)
    is_an_argument = any(result is each for each in (*call.args, *call.kwargs.values()))
    return result if is_an_argument else _placed(result, source)


def _multiply_widely(call: Call) -> Any:
    """Only a GPU gives a product another type than its factors have."""
    options = dict(call.kwargs)
    dtype = options.pop("out_dtype")
    return call.function(*(each.to(dtype) for each in call.args), **options)


def _pin(call: Call) -> Any:
    if call.function is not torch.Tensor.pin_memory:
        return _placed(call.function(*call.args, **{**call.kwargs, "pin_memory": False}), PINNED)
    if call.operands_device is not None:
        raise CannotPin("cannot pin a tensor that is on a CUDA device; only dense CPU tensors can be pinned")
    return _moved(call.args[0], PINNED)


def _names_a_device(call: Call) -> bool:
    given = [call.kwargs.get("device"), *(call.args[1:2] if call.function is torch.Tensor.to else ())]
    return any(isinstance(each, (str, torch.device)) for each in given)


def _placed(result: Any, place: int) -> Any:
    for tensor in result if isinstance(result, (tuple, list)) else [result]:
        if isinstance(tensor, torch.Tensor):
            put(tensor, place)
    return result


def _moved(tensor: Any, place: int | None) -> Any:
    is_dense = isinstance(tensor, torch.Tensor) and not is_lazy(tensor) and tensor.layout == torch.strided
    if not is_dense or place_of(tensor) == place:
        return tensor
    put(copy := tensor.clone(), place)
    return copy


@functools.cache
def _may_draw(name: str) -> bool:
    return bool(_MAY_DRAW.search(name))


def _attend(call: Call) -> Any:
    """A script may allow only the kernels of GPUs, and a distributed tensor knows no others."""
    backends = torch.nn.attention.SDPBackend
    query: Any = call.args[0] if call.args else None
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.MATH]):
        if not is_a(query, "torch.distributed.tensor", "DTensor"):
            return call.run()
        shards = [each.to_local() if type(each) is type(query) else each for each in call.args]
        return query.from_local(call.function(*shards, **call.kwargs), query.device_mesh, query.placements)


def _run(call: Call, generator: torch.Generator) -> Any:
    may_draw, casts = _may_draw(getattr(call.function, "__name__", "")), torch.is_autocast_enabled("cuda")
    if not may_draw and not casts:
        return call.run()
    with ExitStack() as conditions:
        if may_draw:
            conditions.enter_context(torch_private.drawing_from(generator))
        # Half precision is slow on most processors, so only what has such an operand is cast.
        if casts and any(isinstance(each, torch.Tensor) and each.dtype in _HALVES for each in call.args):
            conditions.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        return _attend(call) if call.function is _ATTEND else call.run()
