"""List a folder that a run has changed."""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections import deque

from repro_loader.sandbox.linux import error
from repro_loader.sandbox.supervisor.seccomp import HeldCall
from repro_loader.sandbox.supervisor.view import Entry, View

_HEAD = struct.Struct("=QqHB")  # the inode, the position after the entry, the record's length, and the kind
_FIRST_MARK = 0x7000_0000


class Listings:
    """A reader's descriptor is exchanged for one of the same folder, whose position marks the listing that it is in.

    So the mark follows `dup` and `fork`, and goes when the descriptor is rewound or closed.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._next_mark = _FIRST_MARK
        self._unfinished: dict[int, deque[bytes]] = {}

    def read(self, call: HeldCall, descriptor: int, address: int, size: int) -> int | None:
        link = f"/proc/{call.thread}/fd/{descriptor}"
        path = self._view.path_of(os.readlink(link))
        if not self._view.has_other_entries(path):
            return None
        if not (mark := call.field(f"fdinfo/{descriptor}", "pos")):
            mark, self._next_mark = self._next_mark, self._next_mark + 1
            os.lseek(marked := os.open(link, os.O_RDONLY | os.O_DIRECTORY), mark, os.SEEK_SET)
            call.hand_over(marked, replacing=descriptor)
            dots = [Entry(name, os.stat(link).st_ino, stat.S_IFDIR) for name in (".", "..")]
            self._unfinished[mark] = deque(_record(each, mark) for each in (*dots, *self._view.entries(path)))
        elif not _FIRST_MARK <= mark < self._next_mark:
            return None  # The kernel began this listing before the folder changed, and may finish it.
        return call.write(address, self._take(mark, size))

    def _take(self, mark: int, size: int) -> bytes:
        records, taken = self._unfinished.pop(mark, deque()), bytearray()
        while records and len(taken) + len(records[0]) <= size:
            taken += records.popleft()
        if records:
            self._unfinished[mark] = records
            if not taken:
                raise error(errno.EINVAL)
        return bytes(taken)


def _record(entry: Entry, mark: int) -> bytes:
    name = os.fsencode(entry.name)
    length = (_HEAD.size + len(name) + 8) // 8 * 8
    return (_HEAD.pack(entry.inode, mark, length, entry.kind >> 12) + name).ljust(length, b"\0")
