"""The one look at the call stack. It only reads.

torch calls no hook of a dataset when a pass begins, and no framework tells a dataset or a sampler which loader is
reading it. A dataset that is given to the Hugging Face ``Trainer`` alone has no other way to learn of either.
"""

from __future__ import annotations

import sys
from typing import Any


def running(
    modules: tuple[str, ...], function: str | None = None, argument: str = "self", having: str = "__class__"
) -> Any:
    """Return ``argument`` of the nearest call in ``modules`` where it has the attribute ``having``."""
    frame = sys._getframe().f_back
    while frame is not None:
        is_wanted = frame.f_globals.get("__name__") in modules and function in (None, frame.f_code.co_name)
        if is_wanted and (value := frame.f_locals.get(argument)) is not None and hasattr(value, having):
            return value
        frame = frame.f_back
    return None
