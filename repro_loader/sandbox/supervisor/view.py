"""The files as a run sees them: what it has written, laid over the real ones.

What it writes to `/a/b` is stored at `CHANGES/a/b`. Removing or renaming a real file only changes its origin, which is
the real path that shows at a path of the view. So nothing here costs more for a large folder, or for a large file
that is not changed.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from repro_loader.sandbox.linux import error
from repro_loader.sandbox.model import TOO_LARGE, Sandbox, is_too_large, is_within

_MOST_LINKS = 40  # as in the kernel
_MOST_REMEMBERED = 100_000


class Refusal(Exception):
    """The view cannot do what the real file system would. The arguments are the path and the reason."""


class Found(NamedTuple):
    path: str  # in the view, with no link in it
    place: str  # where that is on disk, or would be
    mode: int  # 0 if nothing is there
    is_plain: bool  # the kernel, left to itself, would get to the same place

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Entry(NamedTuple):
    name: str
    inode: int
    kind: int  # as in a mode, or 0 to have the reader ask


@dataclass
class _Origin:
    real: str | None  # None where nothing real shows
    children: dict[str, _Origin] = field(default_factory=dict)

    def of_child(self, name: str) -> _Origin:
        return self.children.get(name) or _Origin(None if self.real is None else f"{self.real}/{name}")


def _mode(place: str) -> int:
    try:
        return os.lstat(place).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


class View:
    """A run on two hash seeds has two supervisors, so each learns the origins from a journal that they share."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self._changes = sandbox, sandbox.changes
        self._journal = os.open(os.path.join(sandbox.folder, "journal"), os.O_CREAT | os.O_RDWR | os.O_APPEND, 0o600)
        self._read = 0  # bytes of the journal
        self._root = _Origin("")
        self._folders: dict[str, Found] = {}  # by the text that led to them
        self._thread = 0

    @property
    def is_untouched(self) -> bool:
        return not self._read and not os.fstat(self._journal).st_size

    @contextmanager
    def turn_of(self, thread: int) -> Iterator[None]:
        """Everything below is for use within a turn."""
        self._thread = thread
        fcntl.flock(self._journal, fcntl.LOCK_EX)
        try:
            self._catch_up()
            yield
        finally:
            fcntl.flock(self._journal, fcntl.LOCK_UN)

    # Origins

    def _record(self, path: str | None, moved_to: str | None = None) -> None:
        """Nothing real shows at `path` from now on. With None, this only says that something has been written."""
        line = json.dumps([path, moved_to]).encode() + b"\n"
        if os.write(self._journal, line) < len(line):
            os.ftruncate(self._journal, self._read)
            raise error(errno.ENOSPC)
        self._catch_up()

    def _catch_up(self) -> None:
        if news := os.pread(self._journal, os.fstat(self._journal).st_size - self._read, self._read):
            self._read += len(news)
            self._folders.clear()
        for path, moved_to in map(json.loads, news.splitlines()):
            if path is not None:
                former = self._exchange(path, _Origin(None))
                if moved_to is not None:
                    self._exchange(moved_to, former)

    def _exchange(self, path: str, origin: _Origin) -> _Origin:
        *parents, last = path.split("/")[1:]
        node = self._root
        for name in parents:
            node = node.children.setdefault(name, node.of_child(name))
        former, node.children[last] = node.of_child(last), origin
        return former

    def _origin(self, path: str) -> _Origin:
        node = self._root
        for name in filter(None, path.split("/")):
            node = node.of_child(name)
        return node

    def _real(self, path: str) -> str | None:
        if not self._root.children:
            return path
        return "/" if path == "/" else self._origin(path).real

    # Looking

    def path_of(self, place: str) -> str:
        """Return the path that a descriptor of `place` stands for."""
        return (place.removeprefix(self._changes) or "/") if is_within(place, [self._changes]) else place

    def own_place(self, path: str) -> str:
        return self._changes + path

    def find(self, text: str, *, follow: bool, links: int = 0) -> Found:
        """Resolve an absolute path as the kernel would in the view. Only its last part may be missing."""
        before, _, name = text.rstrip("/").rpartition("/")
        if not name:
            return Found("/", "/", stat.S_IFDIR, True)
        folder = self._folder(before or "/", links)
        if folder.path == "/proc" and name in ("self", "thread-self"):
            name = str(self._thread)
        path = os.path.normpath(os.path.join(folder.path, name))
        place, mode = self._locate(path)
        is_plain = folder.is_plain and place == path
        if stat.S_ISLNK(mode) and (follow or text.endswith("/")):
            if links == _MOST_LINKS:
                raise error(errno.ELOOP)
            target = os.path.join(folder.path, os.readlink(place))
            # A link in /proc may lead to what has no path, such as a pipe or a removed file.
            if not path.startswith("/proc/") or os.path.exists(target):
                found = self.find(target, follow=True, links=links + 1)
                path, place, mode, is_plain = found.path, found.place, found.mode, is_plain and found.is_plain
        if mode and text.endswith("/") and not stat.S_ISDIR(mode):
            raise error(errno.ENOTDIR)
        return Found(path, place, mode, is_plain)

    def _folder(self, text: str, links: int) -> Found:
        if found := self._folders.get(text):
            return found
        found = self.find(text, follow=True, links=links)
        if not found.is_folder:
            raise error(errno.ENOTDIR if found.mode else errno.ENOENT)
        # Real folders change with no word to the journal, and /proc looks different to each caller.
        is_lasting = not self.sandbox.is_real(found.path) and not self.sandbox.is_real(text)
        if is_lasting and len(self._folders) < _MOST_REMEMBERED:
            self._folders[text] = found
        return found

    def _locate(self, path: str) -> tuple[str, int]:
        """A real folder stays the real one while its entries change, so that it keeps its identity and its locks."""
        if not self._read or self.sandbox.is_real(path):
            return path, _mode(path)
        own, real = self.own_place(path), self._real(path)
        mode = _mode(own)
        if real is None or (mode and not (stat.S_ISDIR(mode) and real == path)):
            return own, mode
        if stat.S_ISDIR(mode := _mode(real)) and real != path:  # A descriptor of it must tell its new name.
            os.makedirs(own, exist_ok=True)
            return own, mode
        return real, mode

    def has_other_entries(self, path: str) -> bool:
        """Tell whether a folder's entries may differ from those of the real one."""
        return not self.sandbox.is_real(path) and (self._real(path) != path or bool(_mode(self.own_place(path))))

    def entries(self, path: str) -> Iterator[Entry]:
        origin, own = self._origin(path), self.own_place(path)
        written = {each.name: each for each in _entries_in(own)} if _mode(own) else {}
        yield from written.values()
        hidden = {name for name, child in origin.children.items() if child.real != f"{origin.real}/{name}"}
        for name in sorted(hidden - written.keys()):
            if (renamed := origin.children[name].real) and os.path.lexists(renamed):
                yield Entry(name, (status := os.lstat(renamed)).st_ino, stat.S_IFMT(status.st_mode))
        if origin.real is not None:
            yield from (
                each for each in _entries_in(origin.real or "/") if each.name not in written and each.name not in hidden
            )

    # Changing

    def make_room(self, found: Found) -> str:
        """Return the place for an entry that is to be made, replaced or removed."""
        if self.sandbox.is_real(found.path):
            return found.path
        require_access(self._locate(folder := os.path.dirname(found.path))[0])
        return self._own_folder(folder) + "/" + os.path.basename(found.path)

    def _own_folder(self, path: str) -> str:
        if not self._read:
            self._record(None)
        os.makedirs(own := self.own_place(path).rstrip("/"), exist_ok=True)
        return own

    def hide_the_real(self, found: Found) -> None:
        if not self.sandbox.is_real(found.path):
            self._record(found.path)

    def own(self, found: Found, *, with_contents: bool = True) -> str:
        """Return a place where something that exists may be changed."""
        own = self.own_place(found.path)
        if not found.mode:
            raise error(errno.ENOENT)
        if found.place == own or self.sandbox.is_real(found.path):
            return found.place
        if found.is_folder:
            return self._own_folder(found.path)
        self._own_folder(os.path.dirname(found.path))
        if stat.S_ISLNK(found.mode):
            os.symlink(os.readlink(found.place), own)
        elif not stat.S_ISREG(found.mode):
            raise Refusal(found.place, "it is no regular file")
        elif with_contents and is_too_large(os.stat(found.place)):
            raise Refusal(found.place, TOO_LARGE)
        else:
            draft = os.path.join(self.sandbox.folder, "draft")
            _copy(found.place, draft, with_contents)
            os.replace(draft, own)
        return own

    def remove(self, found: Found) -> None:
        if found.is_folder and any(True for _ in self.entries(found.path)):
            raise error(errno.ENOTEMPTY)
        if _mode(own := self.make_room(found)):
            (os.rmdir if found.is_folder else os.unlink)(own)
        self.hide_the_real(found)

    def move(self, source: Found, target: Found) -> None:
        if source.path == target.path:
            return
        if is_within(target.path, [source.path]):
            raise error(errno.EINVAL)
        if is_within(source.path, [target.path]):
            raise error(errno.ENOTEMPTY)
        if target.mode and source.is_folder != target.is_folder:
            raise error(errno.EISDIR if target.is_folder else errno.ENOTDIR)
        old, new = self.make_room(source), self.make_room(target)
        crosses = self.sandbox.is_real(source.path) or self.sandbox.is_real(target.path)
        if crosses and not self.sandbox.is_real(source.path):
            if source.is_folder and self._real(source.path) is not None:
                raise Refusal(source.place, "it is a whole folder, and would move to one that stays real")
            self.own(source)
        if target.mode and (target.is_folder or not _mode(old)):
            self.remove(target)
        if _mode(old):
            shutil.move(old, new)  # A real folder may lie on another disk than the run's changes.
        if crosses:
            self.hide_the_real(source)
            self.hide_the_real(target)
        else:
            self._record(source.path, target.path)


def _entries_in(place: str) -> Iterator[Entry]:
    with os.scandir(place) as listing:
        for each in listing:
            is_file, is_folder = each.is_file(follow_symlinks=False), each.is_dir(follow_symlinks=False)
            yield Entry(each.name, each.inode(), stat.S_IFREG if is_file else stat.S_IFDIR if is_folder else 0)


def require_access(place: str) -> None:
    """What the user could not write stays unwritable, since programs choose their folders by trying."""
    if not os.access(place, os.W_OK):
        raise error(errno.EROFS if os.statvfs(place).f_flag & os.ST_RDONLY else errno.EACCES)


def _copy(source: str, target: str, with_contents: bool) -> None:
    """This skips the holes of a sparse file, which `shutil` would fill."""
    with open(source, "rb") as old, open(target, "wb") as new:
        size, position = os.fstat(old.fileno()).st_size if with_contents else 0, 0
        new.truncate(size)
        while position < size:
            try:
                position = os.lseek(old.fileno(), position, os.SEEK_DATA)
            except OSError:  # Only a hole is left.
                break
            length = os.lseek(old.fileno(), position, os.SEEK_HOLE) - position
            os.lseek(new.fileno(), position, os.SEEK_SET)
            position += os.sendfile(new.fileno(), old.fileno(), position, length)
    shutil.copystat(source, target)
