"""The one look at the call stack. It only reads.

torch calls no hook of a dataset when a pass begins, and a dataset that is given to a trainer alone can add no callback
to it. Lightning's entry point for callbacks would be loaded by every ``Trainer`` in the environment.
"""

import sys
from typing import Any


def running(modules: tuple[str, ...], having: str) -> Any:
    """Return the nearest object that has the attribute ``having``, and is running a method from ``modules``."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and hasattr(owner := frame.f_locals.get("self"), having):
            return owner
        frame = frame.f_back
    return None
