"""Values that a process hands down to those that it starts, under every start method."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Heritage(Generic[T]):
    """``find`` is called in the parent as it starts a child, which then has the result as ``inherited``."""

    def __init__(self, find: Callable[[], T | None]) -> None:
        self._find = find
        self.inherited: T | None = None
        self._for_fork: T | None = None
        _by_finder[find] = self
        # multiprocessing pickles these settings for every process that it does not fork.
        multiprocessing.current_process()._config[find.__module__] = self  # type: ignore[attr-defined]
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: setattr(self, "_for_fork", find()),
                after_in_parent=lambda: setattr(self, "_for_fork", None),
                after_in_child=lambda: setattr(self, "inherited", self._for_fork),
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._find, self._find())


_by_finder: dict[object, Heritage[Any]] = {}


def _inherit(find: object, value: object) -> Heritage[Any]:
    # Unpickling `find` has imported its module, and so made the child's own object.
    _by_finder[find].inherited = value
    return _by_finder[find]
