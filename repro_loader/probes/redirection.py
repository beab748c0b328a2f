"""Send a script's file operations to the shadow, and hide from it that the shadow is made of links."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from repro_loader.probes import callsite
from repro_loader.probes.context import emit, here
from repro_loader.probes.listings import Entries, rebind_in_pathlib
from repro_loader.probes.patching import Patches
from repro_loader.probes.shadow import IN_PLACE, Shadow, real_thing
from repro_loader.probes.torch_private import ZIP_WRITER
from repro_loader.scenario.env import Skip
from repro_loader.trace.events import Loaded, Saved

# What a call does with a path. It looks at it, loads its contents, reads a link itself, makes or removes the name,
# changes or replaces the contents, or saves a checkpoint.
READ, LOAD, LINK, NAME, CHANGE, REPLACE, SAVE = "read", "load", "link", "name", "change", "replace", "save"

_CHECKPOINT = re.compile(r"ckpt|checkpoint|snapshot|state|resume|\.(pth?|pkl|pickle|safetensors|distcp)$", re.I)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# For each function, the keyword and the use of its first arguments.
_OF_OS: dict[str, list[tuple[str, str]]] = {
    **{name: [("path", READ)] for name in ("stat", "access", "listdir", "statvfs", "getxattr", "listxattr")},
    **{name: [("path", NAME)] for name in ("mkdir", "mkfifo", "remove", "unlink")},
    **{name: [("path", CHANGE)] for name in ("chdir", "rmdir", "chmod", "chown", "utime", "truncate", "setxattr")},
    **{name: [("src", NAME), ("dst", NAME)] for name in ("rename", "replace")},
    "lstat": [("path", LINK)],
    "readlink": [("path", LINK)],
    "link": [("src", CHANGE), ("dst", NAME)],
}
# These hand a path to compiled code.
_OF_LIBRARIES: dict[tuple[str, str], list[tuple[str, str | None]]] = {
    ("torch.serialization", ZIP_WRITER): [("name_or_buffer", SAVE)],
    ("torch", "load"): [("f", LOAD)],
    ("safetensors.torch", "serialize_file"): [("", None), ("filename", SAVE)],
    ("safetensors.numpy", "serialize_file"): [("", None), ("filename", SAVE)],
    ("safetensors.torch", "safe_open"): [("filename", LOAD)],
    ("pyarrow", "memory_map"): [("path", READ)],
    ("pyarrow", "input_stream"): [("source", READ)],
    ("cv2", "imwrite"): [("filename", REPLACE)],
    ("cv2", "imread"): [("filename", READ)],
}
_SAVED_OPENS = (("tarfile", "bltn_open"), ("bz2", "_builtin_open"), ("tokenize", "_builtin_open"))
_AUDITED = ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate")

_thread = threading.local()


def _use_of_mode(mode: str) -> str:
    if "w" in mode:
        return REPLACE
    return CHANGE if set(mode) & set("ax+") else LOAD


def _use_of_flags(flags: int) -> str:
    if flags & os.O_TRUNC:
        return REPLACE
    if flags & _WRITE_FLAGS:
        return CHANGE
    return LINK if flags & os.O_NOFOLLOW else READ


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _note_checkpoint(place: str, use: str) -> None:
    if use == SAVE or (use == REPLACE and _CHECKPOINT.search(os.path.basename(place))):
        emit(Saved(os.path.realpath(place)))
    elif use == LOAD and not here.iterating:
        emit(Loaded(os.path.realpath(place)))


class _Entry:
    """An entry of a folder in the shadow, under the path that the script would expect."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any, real: str | None) -> None:
        self._entry, self._real = entry, real
        self.name, self.path = entry.name, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path) if self._real else self._entry.is_symlink()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_file() and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._entry.stat() if follow_symlinks else os.lstat(self.path)


@contextmanager
def _unredirected() -> Iterator[None]:
    before, _thread.is_busy = getattr(_thread, "is_busy", False), True
    try:
        yield
    finally:
        _thread.is_busy = before


class _Redirector:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """All the processes of a run share the shadow."""
        import fcntl

        with _unredirected(), open(f"{self._shadow.root}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A process that was forked meanwhile would keep it otherwise.

    def place(self, path: Any, use: str | None, folder: int | None = None) -> Any:
        """Return the path to use instead, or the very same one."""
        if getattr(_thread, "is_busy", False) or not use or not isinstance(path, (str, bytes, os.PathLike)):
            return path
        if not (text := os.fsdecode(path)):
            return path
        with _unredirected():
            logical = self._shadow.logical(text if folder is None else os.path.join(_path_of_descriptor(folder), text))
            if not self._shadow.covers(logical):
                return path
            place = self._prepare(logical, use)
            if here.scenario.experiment == "restart":
                _note_checkpoint(place, use)
        return os.fsencode(place) if isinstance(os.fspath(path), bytes) else place

    def _prepare(self, logical: str, use: str) -> str:
        place = self._shadow.root + logical
        if use in (READ, LOAD, LINK):
            if not os.path.lexists(place):
                with self._alone():  # Another process may be exchanging a link above it for a folder.
                    pass
            return (use == LINK and real_thing(place)) or place
        with self._alone():
            if use == NAME:
                return self._shadow.own_name(logical)
            return self._shadow.own_contents(logical, keep=use == CHANGE)

    def call(self, uses: list[tuple[str, Any]], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, asked = list(args), {}
        for number, (keyword, use) in enumerate(uses):
            is_positional = number < len(args)
            path = args[number] if is_positional else kwargs.get(keyword)
            if kwargs.get("follow_symlinks") is False and use == READ:
                use = LINK
            folder = kwargs.get(f"{keyword}_dir_fd", kwargs.get("dir_fd"))
            if (place := self.place(path, use, folder)) is not path:
                asked[place] = os.fspath(path)  # type: ignore[arg-type]
                if is_positional:
                    arguments[number] = place
                else:
                    kwargs[keyword] = place
        try:
            return original(*arguments, **kwargs)
        except OSError as error:
            if error.filename in asked:
                error.filename = asked[error.filename]
            raise

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return self.call([("file", _use_of_mode(mode))], original, file, mode, *args, **kwargs)

    def open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return self.call([("path", _use_of_flags(flags))], original, path, flags, *args, **kwargs)

    def open_hdf5(self, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original(file, self.place(name, _use_of_mode(mode)), mode, *args, **kwargs)

    def connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = not os.fsdecode(database).startswith((":memory:", "file:"))
        return original(self.place(database, CHANGE) if is_file else database, *args, **kwargs)

    def make_link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        target = self.place(src, READ) if os.path.isabs(src) else src
        return self.call([("src", None), ("dst", NAME)], original, target, dst, *args, **kwargs)

    def scan(self, original: Any, path: Any = ".") -> Any:
        if (place := self.place(path, READ)) is path:
            return original(path)
        with self.call([("path", READ)], original, path) as entries, _unredirected():
            folder, holds_our_links = os.fspath(path), os.path.realpath(place) == place.rstrip(os.sep)
            return Entries(
                [_Entry(each, folder, real_thing(each.path) if holds_our_links else None) for each in entries]
            )

    def refuse_escape(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook. Code that took hold of a function before it was replaced would write to the real files."""
        if event not in _AUDITED or isinstance(args[0], int) or getattr(_thread, "is_busy", False):
            return
        if event == "open" and not args[2] & _WRITE_FLAGS:
            return
        with _unredirected():
            path = os.fsdecode(args[0])
            if event not in ("open", "os.truncate"):
                path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            elif os.path.exists(path) and not os.path.isfile(path):
                return
            else:
                path = os.path.realpath(path)
            is_real = not path.startswith(self._shadow.root) and os.path.isdir(os.path.dirname(path))
        if is_real and self._shadow.covers(path) and self._shadow.covers(self._shadow.logical(os.fsdecode(args[0]))):
            raise Skip(f"it writes to {path} in a way that cannot be redirected; {IN_PLACE}")


def missing_only_in_reality(error: str) -> str | None:
    """Return a path from an error's text that the script has made, and which compiled code then did not find."""
    shadow = here.shadow
    for path in re.findall(r"(?<![\w./])/[^\s'\",:]+", error) if shadow else ():
        for candidate in (path, os.path.dirname(path)):
            with _unredirected():
                if shadow and os.path.exists(shadow.place_of(candidate)) and not os.path.exists(candidate):
                    return str(path)
    return None


@contextmanager
def redirecting_files(shadow: Shadow) -> Iterator[None]:
    redirector = _Redirector(shadow)
    special: dict[str, Callable[..., Any]] = {
        "open": redirector.open_descriptor,
        "scandir": redirector.scan,
        "symlink": redirector.make_link,
    }
    plain = {name: functools.partial(redirector.call, uses) for name, uses in _OF_OS.items() if hasattr(os, name)}
    with Patches() as patches:
        patches.set(callsite, "shadow_root", shadow.root)
        for name, around in (plain | special).items():
            original = getattr(os, name)
            patches.wrap(os, name, around)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                able.update([getattr(os, name)] if original in able else [])
        patches.wrap(builtins, "open", redirector.open)
        patches.set(io, "open", builtins.open)
        for module, name in _SAVED_OPENS:
            patches.after_import(module, functools.partial(patches.set, name=name, value=builtins.open))
        rebind_in_pathlib(patches, {name: getattr(os, name) for name in plain | special} | {"open": io.open})
        for (module, name), uses in _OF_LIBRARIES.items():
            around = functools.partial(redirector.call, uses)
            patches.after_import(module, functools.partial(_wrap_if_there, patches, name, around))
        patches.after_import("sqlite3", lambda module: patches.wrap(module, "connect", redirector.connect))
        patches.after_import("h5py", lambda module: patches.wrap(module.File, "__init__", redirector.open_hdf5))
        sys.addaudithook(redirector.refuse_escape)  # It cannot be removed, but the process ends with its run.
        yield


def _wrap_if_there(patches: Patches, name: str, around: Callable[..., Any], module: Any) -> None:
    if hasattr(module, name):
        patches.wrap(module, name, around)
