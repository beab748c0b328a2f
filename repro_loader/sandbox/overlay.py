"""A view of the files from mounts: in a namespace of the run's own, folders get overlays and the rest is read-only.

The kernel gives a user no overlay on a folder that has a mount below it. So `/` gets none, and each folder in it does.
"""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from repro_loader.sandbox import linux
from repro_loader.sandbox.model import TOO_LARGE, Sandbox, is_too_large, is_within

# A call can fail with these under an overlay, though it would work on the real files.
ERRORS = (errno.EROFS, errno.EXDEV, errno.EOVERFLOW)

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_PRIVATE, _RECURSIVE_MOUNT, _RECURSIVE = 1 << 18, 1 << 14, 0x8000
_CLONE, _FROM_DESCRIPTOR, _READ_ONLY = 1, 4, 1
_CAPABILITIES_VERSION = 0x20080522
_ALL_USERS = ["0", "0", "4294967295"]  # the map of the first user namespace
_UNMAPPED = 65534  # In a user namespace, this stands for every other user and group.
_MOST_OVERLAYS, _MOST_ENTRIES = 48, 256  # Each run pays for them.
_MAKER = "maker"  # a link to the id of the process whose namespaces the run's other processes join


def enter(sandbox: Sandbox) -> None:
    """Raise `OSError` if the system does not allow it. The process must have no other thread."""
    tops = _folders_to_cover(sandbox)
    _leave_the_namespaces()
    # The root of a rootless container is a user too, and may not set the attributes that an overlay usually keeps.
    as_a_user = Path("/proc/self/uid_map").read_text().split() != _ALL_USERS
    linux.call("mount", None, "/", None, _PRIVATE | _RECURSIVE_MOUNT, None)
    kept = {path: _detached_copy(path) for path in (*sorted(sandbox.real), *_sockets(sandbox))}
    os.chdir(sandbox.folder)
    covered = [top for number, top in enumerate(tops) if _cover(top, number, sandbox, as_a_user)]
    _set_attributes("/", _RECURSIVE, on=_READ_ONLY)
    for top in covered:
        _set_attributes(top, 0, off=_READ_ONLY)
    for path, copy in kept.items():
        _attach(copy, path)
    os.symlink(str(os.getpid()), os.path.join(sandbox.folder, _MAKER))
    _settle_in(sandbox)


def join(sandbox: Sandbox) -> None:
    """Wait for another process to `enter`, and share its view. If it fails instead, the host ends this one."""
    while True:
        with suppress(FileNotFoundError):
            maker = os.readlink(os.path.join(sandbox.folder, _MAKER))
            namespaces = {kind: os.open(f"/proc/{maker}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")}
            break
        time.sleep(0.002)
    for kind, descriptor in namespaces.items():
        if not os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/self/ns/{kind}")):
            linux.call("setns", descriptor, 0)
        os.close(descriptor)
    _settle_in(sandbox)


def shortcoming(path: str, *, copies: bool = False) -> str:
    """Inside an overlay, say why it cannot take a change to this existing file, or to this folder's entries."""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return "no overlay could be laid over that place"
    if stat.S_ISFIFO((status := os.stat(path)).st_mode):
        return "a pipe does not lead out of an overlay"
    if copies and stat.S_ISREG(status.st_mode) and is_too_large(status):
        return TOO_LARGE
    for each in itertools.takewhile(lambda each: not os.path.ismount(each), (Path(path), *Path(path).parents)):
        status = os.stat(each)
        if _UNMAPPED in {status.st_uid, status.st_gid} - {os.geteuid(), os.getegid()}:
            return f"an overlay cannot change what lies in {each}, which belongs to another user or group"
    return ""


def was_made_here(folder: str, sandbox: Sandbox) -> bool:
    """An overlay gives a single link to a folder that merges a real one with its changes."""
    return os.path.isdir(sandbox.changes + folder) and os.stat(folder).st_nlink > 1


def _folders_to_cover(sandbox: Sandbox) -> list[str]:
    """The places where programs usually write come first. Only the folders around them are taken apart."""
    mounts = {each.mountpoint: each for each in psutil.disk_partitions(all=True)}
    points = list(mounts)
    mounts = {path: each for path, each in mounts.items() if not sandbox.is_real(path)}
    if sandbox.is_project_enclosed or any(each.fstype == "autofs" for each in mounts.values()):
        raise OSError("an overlay would expose the project, or keep a file system from being mounted on demand")
    usual = [sandbox.project, *map(os.path.realpath, (tempfile.gettempdir(), os.path.expanduser("~")))]
    writable = [path for path, each in mounts.items() if "rw" in each.opts.split(",") and os.path.isdir(path)]
    tops = dict.fromkeys(top for path in ("/", *writable) for top in _without_mounts_below(path, points, usual))
    tops = dict.fromkeys(top for top in tops if not sandbox.is_real(top) and not _is_read_only(top))
    return sorted(tops, key=lambda top: not any(is_within(path, [top]) for path in usual))[:_MOST_OVERLAYS]


def _without_mounts_below(folder: str, points: Collection[str], usual: Collection[str]) -> Iterator[str]:
    if not any(point != folder and is_within(point, [folder]) for point in points):
        yield folder
    elif below := [path for path in usual if is_within(path, [folder])]:
        names = [name for path in below for name in Path(path).relative_to(folder).parts[:1]]
        with suppress(PermissionError), os.scandir(folder) as entries:
            listed = itertools.islice(entries, _MOST_ENTRIES)
            names += [entry.name for entry in listed if entry.is_dir(follow_symlinks=False)]
        for name in dict.fromkeys(names):
            yield from _without_mounts_below(os.path.join(folder, name), points, usual)


def _is_read_only(folder: str) -> bool:
    return not os.access(folder, os.X_OK) or bool(os.statvfs(folder).f_flag & os.ST_RDONLY)


def _leave_the_namespaces() -> None:
    """Root does without a user namespace, and so keeps its rights over others' files."""
    with suppress(PermissionError):
        linux.call("unshare", _NEW_MOUNTS)
        return
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", _NEW_MOUNTS | _NEW_USERS)
    for name, text in {"uid_map": f"{user} {user} 1", "setgroups": "deny", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)


def _sockets(sandbox: Sandbox) -> set[str]:
    """Nothing connects to a server's socket through an overlay, so each stays real."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = {os.path.realpath("/" + line.partition(" /")[2]) for line in lines if " /" in line}
    return {path for path in paths if not sandbox.is_real(path) and os.path.exists(path) and Path(path).is_socket()}


def _detached_copy(path: str) -> int | None:
    with suppress(FileNotFoundError):  # Its owner has just removed it.
        return linux.call("open_tree", linux.AT_FDCWD, path, _CLONE | _RECURSIVE | os.O_CLOEXEC)
    return None


def _attach(copy: int | None, path: str) -> None:
    if copy is not None:
        with suppress(FileNotFoundError):
            linux.call("move_mount", copy, "", linux.AT_FDCWD, path, _FROM_DESCRIPTOR)
        os.close(copy)


def _cover(top: str, number: int, sandbox: Sandbox, as_a_user: bool) -> bool:
    """Return whether it worked, which depends on the folder's file system.

    The working directory is the sandbox's folder, which stays in reach that way once an overlay hides its path.
    """
    upper, work = os.path.relpath(sandbox.changes + top, sandbox.folder), f"work-{number}"
    descriptors = []
    try:
        os.makedirs(upper)
        os.mkdir(work)
        shutil.copymode(top, upper)
        # Descriptors spare the names any escaping, and `volatile` spares the disk a flush after every run.
        descriptors += [os.open(path, os.O_PATH) for path in (top, upper, work)]
        options = "lowerdir={},upperdir={},workdir={},volatile".format(*(f"/proc/self/fd/{n}" for n in descriptors))
        linux.call("mount", "overlay", top, "overlay", 0, options + (",userxattr" if as_a_user else ""))
    except OSError:
        return False
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return True


def _set_attributes(path: str, flags: int, *, on: int = 0, off: int = 0) -> None:
    attributes = struct.pack("4Q", on, off, 0, 0)
    linux.call("mount_setattr", linux.AT_FDCWD, path, flags, attributes, len(attributes))


def _settle_in(sandbox: Sandbox) -> None:
    if os.geteuid():  # A user namespace gives rights that the user's program would not have.
        linux.call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
    os.chdir(sandbox.project)
