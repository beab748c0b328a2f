"""The first use of CUDA starts the driver. After it `CUDA_VISIBLE_DEVICES` is not read, and no fork has CUDA."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def asks_nvml() -> bool:
    """Tell whether `torch.cuda.is_available` does without the driver."""
    return os.environ.get(_ASK_NVML) == "1"


@contextmanager
def asking_nvml() -> Iterator[None]:
    """For code that runs before the ranks are forked."""
    before, os.environ[_ASK_NVML] = os.environ.get(_ASK_NVML), "1"
    try:
        yield
    finally:
        os.environ.pop(_ASK_NVML, None)
        os.environ.update({} if before is None else {_ASK_NVML: before})


class Visibility:
    def __init__(self) -> None:
        self._at_first = self._when_used = os.environ.get(_VARIABLE)
        self.is_settled = False

    def settle(self) -> None:
        if not self.is_settled:
            self._when_used, self.is_settled = os.environ.get(_VARIABLE), True

    @property
    def chosen(self) -> list[str] | None:
        """The devices that the user's code has chosen in time, or None if it has not."""
        value = self._when_used if self.is_settled else os.environ.get(_VARIABLE)
        if value is None or value == self._at_first:
            return None
        return [name.strip() for name in value.split(",") if name.strip()]


current = Visibility()  # Whatever switches devices on puts a new one here.
