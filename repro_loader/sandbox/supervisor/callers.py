"""The paths that a held call names, as its caller means them."""

from __future__ import annotations

import ctypes
import errno
import os
import resource

from repro_loader.sandbox.linux import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, error
from repro_loader.sandbox.supervisor.seccomp import HeldCall
from repro_loader.sandbox.supervisor.view import Found, View

# Linux no longer enforces this limit, but children still inherit it, and a supervisor may set it.
_RLIMIT_LOCKS = 10
_FIRST_MARK = 1 << 40


class Callers:
    """No process can change another's working directory. So one that exists only in the view is kept here instead.

    A mark in one of the caller's resource limits says which it is.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._directories: dict[int, str] = {}  # by mark

    def change_directory(self, call: HeldCall, path: str | None) -> None:
        """With None, the kernel's working directory counts again."""
        soft, hard = resource.prlimit(call.thread, _RLIMIT_LOCKS)
        if path is not None:
            self._directories[mark := _FIRST_MARK + len(self._directories)] = path
            resource.prlimit(call.thread, _RLIMIT_LOCKS, (mark, hard))
        elif soft in self._directories:
            resource.prlimit(call.thread, _RLIMIT_LOCKS, (hard, hard))

    def path_of(self, call: HeldCall, descriptor: int) -> tuple[str, bool]:
        """Return the path of an open file or the working directory, and whether the kernel would give the same."""
        descriptor = ctypes.c_int(descriptor).value
        is_directory = descriptor == AT_FDCWD
        is_marked = is_directory and self._directories
        if is_marked and (path := self._directories.get(resource.prlimit(call.thread, _RLIMIT_LOCKS)[0])):
            return path, False
        try:
            place = os.readlink(f"/proc/{call.thread}/{'cwd' if is_directory else f'fd/{descriptor}'}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        return (path := self._view.path_of(place)), path == place

    def find(self, call: HeldCall, folder: int, name: int | str, flags: int = 0) -> Found:
        """`name` is a path, or the address of one. The flags are those of the calls that end in `at`."""
        text = name if isinstance(name, str) else call.read_path(name)
        if not text and not flags & AT_EMPTY_PATH:
            raise error(errno.ENOENT)
        follow = not flags & AT_SYMLINK_NOFOLLOW
        if text.startswith("/"):
            return self._view.find(text, follow=follow)
        start, is_plain = self.path_of(call, folder)
        if not start.startswith("/"):  # It is a pipe or the like.
            return Found("/proc", "/proc", 0, True)
        found = self._view.find(f"{start}/{text}" if text else start, follow=follow and bool(text))
        return found._replace(is_plain=found.is_plain and is_plain)
