"""Read from git the files in which a revision differs from the working tree. Nothing is written."""

from __future__ import annotations

import os
import subprocess

from repro_loader.errors import UsageError

_MOST_BYTES = 256 * 2**20
_ABSENT, _PLAIN = b":000000", (b":100644", b":100755")


def _git(*words: str, folder: str | None = None) -> bytes:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *words], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        raise UsageError("git is not installed") from None
    if done.returncode:
        raise UsageError(f"git says: {os.fsdecode(done.stderr).strip()}")
    return done.stdout


def files_at(revision: str) -> dict[str, bytes | None]:
    """Return them by their full paths, with None for those that it lacks. Files that git does not track stay."""
    try:
        root = os.fsdecode(_git("rev-parse", "--show-toplevel")).removesuffix("\n")
        commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except UsageError as error:
        raise UsageError(f"base: {revision!r} is neither a file nor a revision; {error}") from None
    entries = _git("diff", "--raw", "-z", "--no-renames", commit, "--", folder=root).split(b"\0")
    files: dict[str, bytes | None] = {}
    for entry, name in zip(entries[::2], map(os.fsdecode, entries[1::2]), strict=False):
        if not entry.startswith((_ABSENT, *_PLAIN)):
            raise UsageError(f"base: {name} is a link or a submodule that has changed; compare with a recording")
        contents = None if entry.startswith(_ABSENT) else _git("cat-file", "--filters", f"{commit}:{name}", folder=root)
        files[os.path.join(root, name)] = contents
        if sum(len(each or b"") for each in files.values()) > _MOST_BYTES:
            raise UsageError(f"base: over {_MOST_BYTES >> 20} MB of files have changed; compare with a recording")
    return files
