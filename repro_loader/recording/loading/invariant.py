"""Call the user's `invariant` on each batch that a rank receives."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.history.events import InvariantBroken, InvariantHeld
from repro_loader.history.values.fields import is_array
from repro_loader.recording import hooks
from repro_loader.recording.callsite import origin, place
from repro_loader.recording.context import emit, emit_once
from repro_loader.recording.randomness.generators import watch

_LONGEST_MESSAGE = 1000


def uphold(invariant: Any) -> None:
    """Have it called from now on, unless it is None."""
    if invariant is None:
        return
    if not callable(invariant):
        raise UsageError(f"invariant: expected a function of a batch, got {invariant!r}")
    if inspect.isgeneratorfunction(invariant) or inspect.iscoroutinefunction(invariant):
        raise UsageError("invariant: a call of a generator or async function runs none of its code")
    try:
        inspect.signature(invariant).bind(None)
    except TypeError as error:
        raise UsageError(f"invariant: the function must take one batch, but: {error}") from None
    except ValueError:  # A function that is written in C may have no signature.
        pass
    hooks.switched_on.append(_InvariantProbe(invariant))


class _InvariantProbe(hooks.Probe):
    name = "invariant"

    def __init__(self, invariant: Any) -> None:
        self._invariant = invariant

    def batch_recorded(self, batch: Any, number: int) -> None:
        try:
            with watch.rewound():
                answer = self._invariant(batch)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`.
            message = f"{type(error).__name__}: {error}".removesuffix(": ")
            emit(InvariantBroken(number, message[:_LONGEST_MESSAGE], _innermost_own_line(error)))
            return
        if answer is False or (is_array(answer) and "bool" in str(answer.dtype) and not answer.all()):
            code = getattr(self._invariant, "__code__", None)
            site = place(code.co_filename, code.co_firstlineno) if code else ""
            emit(InvariantBroken(number, "the function returned False", site))
        else:
            emit_once(InvariantHeld())


def _innermost_own_line(error: BaseException) -> str:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((place(file, line) for file, line in reversed(lines) if origin(file) == "user"), "")
