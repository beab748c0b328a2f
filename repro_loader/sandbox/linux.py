"""System calls by name, since most of those that a sandbox needs are neither in `os` nor in every C library."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from typing import Any

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000

_PR_SET_NO_NEW_PRIVS = 38

# Calls that were added since Linux 5.1 have one number everywhere.
_EVERYWHERE = {
    "io_uring_setup": 425, "open_tree": 428, "move_mount": 429, "openat2": 437, "faccessat2": 439, "mount_setattr": 442,
    "landlock_create_ruleset": 444, "landlock_add_rule": 445, "landlock_restrict_self": 446, "fchmodat2": 452,
    "setxattrat": 463, "removexattrat": 466, "file_setattr": 469,
}  # fmt: skip
_BY_MACHINE = {
    "x86_64": {
        "open": 2, "stat": 4, "lstat": 6, "access": 21, "connect": 42, "bind": 49, "execve": 59, "truncate": 76,
        "getcwd": 79, "chdir": 80, "fchdir": 81, "rename": 82, "mkdir": 83, "rmdir": 84, "creat": 85, "link": 86,
        "unlink": 87, "symlink": 88, "readlink": 89, "chmod": 90, "fchmod": 91, "chown": 92, "fchown": 93, "lchown": 94,
        "capset": 126, "utime": 132, "mknod": 133, "statfs": 137, "prctl": 157, "mount": 165, "setxattr": 188,
        "lsetxattr": 189, "fsetxattr": 190, "getxattr": 191, "lgetxattr": 192, "listxattr": 194, "llistxattr": 195,
        "removexattr": 197, "lremovexattr": 198, "fremovexattr": 199, "getdents64": 217, "utimes": 235, "openat": 257,
        "mkdirat": 258, "mknodat": 259, "fchownat": 260, "futimesat": 261, "newfstatat": 262, "unlinkat": 263,
        "renameat": 264, "linkat": 265, "symlinkat": 266, "readlinkat": 267, "fchmodat": 268, "faccessat": 269,
        "unshare": 272, "utimensat": 280, "setns": 308, "renameat2": 316, "seccomp": 317, "statx": 332,
    },
    "aarch64": {
        "setxattr": 5, "lsetxattr": 6, "fsetxattr": 7, "getxattr": 8, "lgetxattr": 9, "listxattr": 11, "llistxattr": 12,
        "removexattr": 14, "lremovexattr": 15, "fremovexattr": 16, "getcwd": 17, "mknodat": 33, "mkdirat": 34,
        "unlinkat": 35, "symlinkat": 36, "linkat": 37, "renameat": 38, "mount": 40, "statfs": 43, "truncate": 45,
        "faccessat": 48, "chdir": 49, "fchdir": 50, "fchmod": 52, "fchmodat": 53, "fchownat": 54, "fchown": 55,
        "openat": 56, "getdents64": 61, "readlinkat": 78, "newfstatat": 79, "utimensat": 88, "capset": 91,
        "unshare": 97, "prctl": 167, "bind": 200, "connect": 203, "execve": 221, "setns": 268, "renameat2": 276,
        "seccomp": 277, "statx": 291,
    },
}  # fmt: skip

MACHINE = platform.machine()
IS_KNOWN = sys.platform == "linux" and MACHINE in _BY_MACHINE
NUMBERS = {**_EVERYWHERE, **_BY_MACHINE[MACHINE]} if IS_KNOWN else {}


@functools.cache
def _entry() -> Any:
    entry = ctypes.CDLL(None, use_errno=True).syscall
    entry.restype = ctypes.c_long
    return entry


def call(name: str, *arguments: Any) -> int:
    """An argument is a number, a path, bytes, a ctypes buffer or None. A failure raises `OSError`."""
    result = _entry()(*map(_for_c, (NUMBERS[name], *arguments)))
    if result == -1:
        raise error(ctypes.get_errno())
    return int(result)


def _for_c(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def forgo_new_privileges() -> None:
    """A process may restrict itself only if it can no longer gain rights through a setuid program."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
