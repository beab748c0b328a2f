"""Have the kernel hold back system calls, and answer them from another process. See seccomp_unotify(2)."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from repro_loader.sandbox import linux

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_OTHER_ABI = 0x40000000  # x32's calls have this bit
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in what a filter reads
_ALLOW, _HOLD, _UNKNOWN_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _ONLY_KILLABLE = 1, 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_ON = _AT_THIS_NUMBER = _WAKE_ON_THIS_CORE = 1
_NOTICE, _ANSWER, _DESCRIPTOR = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI"), struct.Struct("QIIII")
_LONGEST_PATH = 4096
# The C library makes `fstat` with these, and a flag in this argument. The kernel can answer that by itself.
_FLAGS_OF_STAT = {"newfstatat": 3, "statx": 2}


def hold_back(held: Collection[str], absent: Collection[str]) -> int:
    """Return the descriptor on which the `held` calls of this process and its descendants wait for an answer.

    The `absent` calls fail as on an older kernel. Names that this machine has no call for are passed over.
    """
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[linux.MACHINE]), _return(_UNKNOWN_CALL)]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _OTHER_ABI), _return(_UNKNOWN_CALL)]
    for name in filter(linux.NUMBERS.__contains__, (*held, *absent)):
        steps = [_return(_HOLD if name in held else _UNKNOWN_CALL)]
        if name in _FLAGS_OF_STAT:
            flags = _ARGUMENTS + 8 * _FLAGS_OF_STAT[name]
            steps = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, linux.AT_EMPTY_PATH), _return(_ALLOW), *steps]
        program += [(_IF_EQUAL, 0, len(steps), linux.NUMBERS[name]), *steps]
    program.append(_return(_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header, flags = struct.pack("HP", len(program), ctypes.addressof(code)), _NEW_LISTENER | _KEEP_SPECULATION
    linux.forgo_new_privileges()
    with suppress(OSError):  # From Linux 5.19, a signal cannot restart a call that is being answered.
        return linux.call("seccomp", _SET_FILTER, flags | _ONLY_KILLABLE, header)
    return linux.call("seccomp", _SET_FILTER, flags, header)


def _return(action: int) -> tuple[int, int, int, int]:
    return _RETURN, 0, 0, action


def hasten(listener: int) -> None:
    """From Linux 6.6, a caller and its supervisor can take turns on one core, which is several times as fast."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)


class HeldCall:
    """The next call that waits on `listener`. Anything here raises `OSError` once its caller has been killed."""

    def __init__(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
        self._listener = listener
        self._id, self.thread, _, self.number, _, _, *self.arguments = _NOTICE.unpack(notice)

    def answer(self, result: int | None) -> None:
        """A negative result is an error's number. With None, the kernel makes the call as it stands."""
        fields = (0, 0, _GO_ON) if result is None else (max(result, 0), min(result, 0), 0)
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(self._id, *fields))

    def hand_over(self, descriptor: int, *, inheritable: bool = False, replacing: int | None = None) -> int:
        """Move one of our descriptors to the caller, and return its number there."""
        flags = 0 if replacing is None else _AT_THIS_NUMBER
        request = _DESCRIPTOR.pack(self._id, flags, descriptor, replacing or 0, 0 if inheritable else os.O_CLOEXEC)
        try:
            return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))
        finally:
            os.close(descriptor)

    def read(self, address: int, size: int) -> bytes:
        with self._memory(os.O_RDONLY) as memory:
            return os.pread(memory, size, address)

    def read_path(self, address: int) -> str:
        text, end, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        if not end:
            raise linux.error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def write(self, address: int, data: bytes) -> int:
        with self._memory(os.O_WRONLY) as memory:
            return os.pwrite(memory, data, address)

    def field(self, file: str, name: str, base: int = 10) -> int:
        """Return a number from one of the caller's files in /proc."""
        with open(f"/proc/{self.thread}/{file}", "rb") as lines:
            return next(int(line.split()[1], base) for line in lines if line.startswith(f"{name}:".encode()))

    @contextmanager
    def _memory(self, flags: int) -> Iterator[int]:
        memory = os.open(f"/proc/{self.thread}/mem", flags)
        try:
            yield memory
        finally:
            os.close(memory)
