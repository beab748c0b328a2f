"""Run a command on a system that forbids the better sandboxes, as a container does: `restricted.py WAY COMMAND...`."""

import ctypes
import errno
import os
import struct
import sys

from repro_loader.sandbox import linux

# The calls to forbid, so that this way is the best one left.
FORBIDDEN = {
    "overlay": [],
    "supervisor": ["unshare", "mount"],
    "Landlock": ["unshare", "mount", "seccomp"],
    "unenforced": ["unshare", "mount", "seccomp", "landlock_create_ruleset"],
}
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000


def forbid(names):
    program = [(LOAD, 0, 0, 0)]
    for name in names:
        program += [(IF_EQUAL, 0, 1, linux.NUMBERS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *step) for step in [*program, (RETURN, 0, 0, ALLOW)])
    )
    linux.forgo_new_privileges()
    linux.call("seccomp", 1, 0, struct.pack("HP", len(program) + 1, ctypes.addressof(code)))


if __name__ == "__main__":
    forbid(FORBIDDEN[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
