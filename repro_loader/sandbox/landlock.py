"""Have the kernel refuse every write of this process and its descendants, except in some folders."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from repro_loader.sandbox import linux

# Version 1 refuses every move between folders, also between those that may be written.
ALLOWS_MOVES = 2

_ASK_FOR_THE_VERSION, _PATH_BENEATH = 1, 1
# The rights to write a file, and to make or remove each kind of entry; then to move one; then to truncate a file.
_RIGHTS_BY_VERSION = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


def version() -> int:
    """Return 0 where there is no Landlock."""
    try:
        return linux.call("landlock_create_ruleset", None, 0, _ASK_FOR_THE_VERSION)
    except OSError:
        return 0


def restrict_writes_to(folders: Iterable[str]) -> None:
    rights = sum(bits for since, bits in _RIGHTS_BY_VERSION.items() if since <= version())
    ruleset = linux.call("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        linux.call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    linux.forgo_new_privileges()
    linux.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
