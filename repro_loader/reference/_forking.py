"""A hook for objects that must get ready before a fork, which does not pickle them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def prepared_before_each_fork(prepare: Callable[[T], None]) -> weakref.WeakSet[T]:
    """Return a set whose living members are passed to ``prepare`` before this process forks."""
    members: weakref.WeakSet[T] = weakref.WeakSet()

    def prepare_all() -> None:
        for member in list(members):
            prepare(member)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=prepare_all)
    return members
