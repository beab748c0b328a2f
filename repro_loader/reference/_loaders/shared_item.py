"""Carrying one item to several processes, with its arrays and tensors stored once."""

import io
import os
import pickle
import tempfile
import weakref
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from .._packed_list import CompactPickler

# Below this, copying through the pipe is cheaper than making and mapping a file.
_SMALLEST_MAPPED = 64 * 1024
# A cache line, and a multiple of every element size.
_ALIGNMENT = 64
# A quarter of the usual limit on descriptors. Items beyond it, which only a long backlog has, are copied.
_MOST_FILES = 256


class SharedItem:
    """A snapshot of an item: a small pickle, and a nameless file that holds the bulk data.

    Having no name, the file cannot be left behind: the kernel frees it with its last descriptor or mapping.
    Readers map it copy-on-write, so that they share its pages and yet cannot change what the others see.
    """

    def __init__(self, item: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        stream = io.BytesIO()
        _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(item)
        self._pickle = stream.getvalue()
        self._descriptor: int | None = None
        # Each buffer is a copy, or else its place in the file.
        self._buffers: list[bytearray | slice] = []
        if sum(buffer.raw().nbytes for buffer in buffers) < _SMALLEST_MAPPED or len(_with_files) >= _MOST_FILES:
            self._buffers += (bytearray(buffer.raw()) for buffer in buffers)
            return
        self._descriptor = _nameless_file()
        _with_files.add(self)
        weakref.finalize(self, os.close, self._descriptor)
        with open(self._descriptor, "wb", closefd=False) as file:
            for buffer in buffers:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._buffers.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))

    def send(self, connection: Connection) -> None:
        connection.send((self._pickle, self._buffers))
        if self._descriptor is not None:
            reduction.send_handle(connection, self._descriptor, 0)


_with_files: weakref.WeakSet[SharedItem] = weakref.WeakSet()


def receive_item(connection: Connection, pickled: bytes, buffers: list[Any]) -> Any:
    """Return the item whose message has just come through ``connection``."""
    if buffers and isinstance(buffers[0], slice):
        # Python's mmap keeps a descriptor for as long as the item lives, which a shuffle buffer cannot afford.
        with open(reduction.recv_handle(connection), "rb") as file:
            path, size = f"/dev/fd/{file.fileno()}", os.fstat(file.fileno()).st_size
            mapped = torch.from_file(path, False, size, dtype=torch.uint8, device="cpu").numpy().data
        buffers = [mapped[place] for place in buffers]
    return pickle.loads(pickled, buffers=buffers)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("repro-loader-chunk")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Pickler(CompactPickler):
    """Lets tensors go out of band, as NumPy's contiguous arrays do by themselves."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.forc:
            return np.ascontiguousarray(value).__reduce_ex__(5)
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return super().reducer_override(value)
        if value.is_quantized or value.is_nested or value.requires_grad or not value.numel():
            return super().reducer_override(value)
        # The explicit stride is for one-element tensors, which count as contiguous with any.
        flat = value.resolve_conj().resolve_neg().contiguous().as_strided([value.numel()], [1])
        return _view_as_tensor, (pickle.PickleBuffer(flat.view(torch.uint8).numpy().data), value.dtype, value.shape)


def _view_as_tensor(buffer: memoryview, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)
