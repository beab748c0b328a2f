"""The folders in which a run reaches the real files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from repro_loader.sandbox.model import is_within

_OF_THE_SYSTEM = ("/dev", "/proc", "/sys")
# Every run would download again what these hold.
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")

_shared: ContextVar[tuple[str, ...]] = ContextVar("shared", default=())


@contextmanager
def sharing_folders(folders: Iterable[os.PathLike[str]]) -> Iterator[None]:
    """Have the checks that begin in this block leave `folders` real, so that their caller sees what is written."""
    token = _shared.set((*_shared.get(), *map(os.path.realpath, folders)))
    try:
        yield
    finally:
        _shared.reset(token)


@contextmanager
def real_folders(project: str) -> Iterator[tuple[str, ...]]:
    """The kernel can only exempt a folder that exists, so a missing cache is made, and removed if it stays empty."""
    # A cache in the project is among the user's files, unless the project is the whole home folder.
    holds_home = is_within(os.path.realpath(os.path.expanduser("~")), [project])
    caches = [cache for cache in _caches() if cache != project and (holds_home or not is_within(cache, [project]))]
    missing = sorted({each for cache in caches for each in _missing_folders(cache)})
    try:
        for folder in missing:
            with suppress(OSError):
                os.mkdir(folder)
        shared = _shared.get()
        whole_project = [project] if is_within(project, shared) else []
        yield tuple(filter(os.path.isdir, dict.fromkeys([*_OF_THE_SYSTEM, *caches, *shared, *whole_project])))
    finally:
        for folder in reversed(missing):
            with suppress(OSError):
                os.rmdir(folder)


def _caches() -> list[str]:
    named = ["~/.cache", *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    # People often move these two to a larger disk, and leave a link.
    moved = [
        path for name in ("huggingface", "torch") if os.path.islink(path := os.path.expanduser(f"~/.cache/{name}"))
    ]
    return [os.path.realpath(os.path.expanduser(path)) for path in (*named, *moved)]


def _missing_folders(path: str) -> Iterator[str]:
    while not os.path.lexists(path) and path != os.path.dirname(path):
        yield path
        path = os.path.dirname(path)
