"""Simulated CUDA devices: each thread has a current device, all data stays on the CPU, and NCCL becomes gloo."""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from repro_loader.patching import Patches
from repro_loader.recording import torch_private
from repro_loader.recording.devices import visibility
from repro_loader.recording.devices.calls import (
    COPIES,
    CURRENT,
    ON_A_DEVICE,
    PINNED,
    PLACE,
    Call,
    cuda_index,
    performing,
    place_of,
)

_MAY_RETURN_THEIR_INPUT = (*COPIES, torch.as_tensor, torch.asarray)
_MAY_LEAVE_THE_DEVICE = (torch.Tensor.cpu, torch.Tensor.type, torch.Tensor.type_as)
_NAME, _MEMORY, _CAPABILITY = "simulated device", 80 * 2**30, (8, 0)
_AMOUNTS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "utilization")
_WITHOUT_EFFECT = (
    *("init", "synchronize", "set_stream", "empty_cache", "ipc_collect", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "range_push", "range_pop", "mark"),
    *("set_rng_state", "set_rng_state_all", "manual_seed", "manual_seed_all", "seed", "seed_all"),
)
_WHOLE_TENSOR_COLLECTIVES = {"all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor"}
_TENSOR_TYPES = ("Bool", "Byte", "Double", "Float", "Half", "Int", "Long")

_thread = threading.local()


class CannotPin(RuntimeError):
    """A real device refuses this too, so it is no gap in the simulation."""


def current_device() -> int:
    return getattr(_thread, "device", 0)  # as on CUDA, a new thread starts on device 0


# Tensors


def _placed(result: Any, place: str, *, copy: bool) -> Any:
    if isinstance(result, torch.Tensor) and result.layout == torch.strided and place_of(result) != place:
        result = result.clone() if copy else result
        with suppress(RuntimeError):  # A batched tensor has no storage.
            setattr(result.untyped_storage(), PLACE, place)
    return result


def _perform(call: Call) -> Any:
    function, index = call.function, call.device
    if function is torch.Tensor.pin_memory:
        if call.is_on_a_device:
            raise CannotPin("cannot pin a tensor that is on a CUDA device; only dense CPU tensors can be pinned")
        return _placed(call.args[0], PINNED, copy=True)
    if function is torch.Tensor.is_pinned:
        return place_of(call.args[0]) == PINNED
    if function is torch.Tensor.record_stream:
        return None
    if call.pins:
        return _placed(function(*call.args, **{**call.kwargs, "pin_memory": False}), PINNED, copy=False)
    if index is None:
        return _derive(call) if call.is_on_a_device else call.run()
    if function in (torch.device, torch_private.PARSE_TO):  # A bare number needs an accelerator to mean anything.
        return call.on("cuda" if index == CURRENT else f"cuda:{index}").run()
    result = call.args[0] if function is torch.Tensor.cuda else call.on("cpu").run()
    return _placed(result, ON_A_DEVICE, copy=function in _MAY_RETURN_THEIR_INPUT)


def _derive(call: Call) -> Any:
    """What is computed from a tensor on a device is there too. In doubt it is not, which can only hide a fault."""
    result, others = call.run(), call.args[1:]
    names_a_place = call.function is torch.Tensor.to and not all(type(each) is torch.dtype for each in others)
    if names_a_place or "device" in call.kwargs or call.function in _MAY_LEAVE_THE_DEVICE:
        return result.clone() if place_of(result) == ON_A_DEVICE else result
    is_an_argument = any(result is each for each in (*others, *call.kwargs.values()))
    return result if is_an_argument else _placed(result, ON_A_DEVICE, copy=False)


def _on_the_cpu(device: Any) -> Any:
    return device if cuda_index(device) is None else "cpu"


def _make_generator(real: Any, device: Any = "cpu") -> Any:
    return real(_on_the_cpu(device))


# Streams and queries


class _Stream:
    """Work is done at once on the CPU, so streams and events have nothing to wait for."""

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        index = cuda_index(device)
        self.device_index = current_device() if index in (None, CURRENT) else index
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

    def elapsed_time(self, end: Any) -> float:
        return 1.0  # Scripts divide by it.

    def synchronize(self, *others: Any) -> None:
        return None

    wait = wait_stream = wait_event = record = synchronize


class _Selected(_Stream):
    """Stands in for `torch.cuda.device`, which selects a device for a block."""


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _device_functions(count: int) -> dict[str, Any]:
    """Return stand-ins by name, for whichever of `torch.cuda`, `torch.accelerator` and their parts has that name."""

    def device_count() -> int:
        return count if (chosen := visibility.current.chosen) is None else len(chosen)

    def set_device(device: Any) -> None:
        index = cuda_index(device)
        if index is None or index >= device_count():
            raise RuntimeError(f"CUDA error: invalid device ordinal: {device!r}")
        if index != CURRENT:
            _thread.device = index

    major, minor = _CAPABILITY
    properties = SimpleNamespace(name=_NAME, total_memory=_MEMORY, major=major, minor=minor, multi_processor_count=1)
    answers: dict[str, Any] = {
        **dict.fromkeys(_WITHOUT_EFFECT),
        **dict.fromkeys(_AMOUNTS, 0),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (_MEMORY, _MEMORY)),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("get_device_name", "memory_summary"), _NAME),
        "memory_stats": defaultdict(int),
        "get_device_capability": _CAPABILITY,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "current_accelerator": torch.device("cuda"),
    }
    return {
        **{name: _answering(answer) for name, answer in answers.items()},
        **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES},
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), current_device),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream),
        **dict.fromkeys(("device", "device_index"), _Selected),
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "stream": lambda stream: nullcontext() if stream is None else _Selected(stream.device),
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        "initial_seed": torch.initial_seed,
    }


def _own_copy(function: Any) -> Any:
    """torch.compile's tables need each name to stand for a function of its own."""
    return lambda *args, **kwargs: function(*args, **kwargs)


# Models and process groups


def _replicate(
    original: Any, wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, *rest: Any, **more: Any
) -> None:
    """DistributedDataParallel refuses device ids for parameters that are really on the CPU."""
    original(wrapper, module, None, None, *rest, **more)


def _keep_on_one_device(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """This is what DataParallel does on a machine with no devices."""
    torch.nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = module, []


def _make_subgroup(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    return original(**{name: given[name] for name in given.keys() - {"backend", "pg_options", "device_id"}})


def _exchange(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NCCL only counts the values, whereas gloo also wants the shapes to agree."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    output, given, *rest = bound.args
    return original(output.view(-1), given.reshape(-1), *rest, **bound.kwargs)


def _reduce(original: Any, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """NCCL can average, whereas the gloo of an older torch only sums."""
    if op != dist.ReduceOp.AVG:
        return original(tensor, op, group, async_op)
    if work := original(tensor, dist.ReduceOp.SUM, group, async_op):
        work.wait()
    tensor.detach().div_(dist.get_world_size(group), rounding_mode=None if tensor.is_floating_point() else "trunc")
    return work


def compile_nothing(patches: Patches) -> None:
    """Compiling for the CPU takes minutes, and changes no batch. The model still gets its usual wrapper."""

    def run_eagerly(original: Any, model: Any = None, **options: Any) -> Any:
        if stance := getattr(torch.compiler, "set_stance", None):
            patches.enter_context(stance("force_eager"))
        return original(model, backend="eager")

    patches.wrap(torch, "compile", run_eagerly)


@contextmanager
def simulating_devices(count: int) -> Iterator[None]:
    parts = [getattr(torch.cuda, name) for name in ("memory", "random", "nvtx")]
    if hasattr(torch, "accelerator"):  # It came with torch 2.6.
        parts.append(torch.accelerator)
    with Patches() as patches, performing(_perform):
        patches.set(visibility, "current", visibility.Visibility())
        for name, value in _device_functions(count).items():
            for module in (torch.cuda, *parts):
                if name in vars(module):
                    patches.set(module, name, value if isinstance(value, type) else _own_copy(value))
        patches.wrap_class(torch, "Stream", lambda real, *args, **kwargs: _Stream(*args, **kwargs), _Stream)
        patches.wrap_class(torch, "Event", lambda real, *args, **kwargs: _Stream(), _Stream)
        patches.wrap_class(torch, "Generator", _make_generator)
        torch_private.declare_a_stream(_Stream)
        torch_private.hook_device_names(patches, _on_the_cpu)
        patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _replicate)
        patches.set(torch.nn.DataParallel, "__init__", _keep_on_one_device)
        patches.set(torch.nn.SyncBatchNorm, "convert_sync_batchnorm", staticmethod(lambda module, *a, **k: module))
        patches.set(dist, "is_nccl_available", lambda: True)
        for module in (dist, dist.distributed_c10d):
            patches.wrap(module, "new_group", _make_subgroup)
        for name in _WHOLE_TENSOR_COLLECTIVES & vars(dist).keys():
            patches.wrap(dist, name, _exchange)
        patches.wrap(dist, "all_reduce", _reduce)
        compile_nothing(patches)
        yield
