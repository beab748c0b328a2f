"""Finding the pieces inside a loader or a dataset, and passing an epoch on to them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Sampler

_MEMBERS_TO_TRY = 64


def forward_epoch(target: object, epoch: int, *, except_to: type | tuple[()] = ()) -> None:
    """Call ``set_epoch`` on ``target`` or, where it has none, on whatever it wraps."""
    if isinstance(target, except_to):
        return
    if hasattr(target, "set_epoch"):
        target.set_epoch(epoch)
    else:
        forward_epoch_to_parts(target, epoch, except_to=except_to)


def forward_epoch_to_parts(target: object, epoch: int, *, except_to: type | tuple[()] = ()) -> None:
    if isinstance(target, ConcatDataset | ChainDataset):
        parts: list[object] = list(target.datasets)
    else:
        parts = [getattr(target, name, None) for name in ("batch_sampler", "sampler", "dataset")]
    for part in parts:
        if part is not None and part is not target:
            forward_epoch(part, epoch, except_to=except_to)


def parts_of(root: object) -> Iterator[Any]:
    """Yield ``root`` and every dataset or sampler that it holds, however deep and under whatever attribute."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            if isinstance(part, ConcatDataset):
                pending += part.datasets
            for value in list(getattr(part, "__dict__", {}).values()):
                pending += _parts_in(value)


def _parts_in(value: object) -> list[object]:
    if type(value) not in (list, tuple, dict):
        return [value] if _could_hold_a_part(value) else []
    members: Any = value.values() if isinstance(value, dict) else value
    # A list may hold millions of samples, so its first members speak for it.
    has_parts = any(isinstance(member, Dataset | Sampler) for member in itertools.islice(members, _MEMBERS_TO_TRY))
    return list(members) if has_parts else []


def _could_hold_a_part(value: object) -> bool:
    kind = type(value)
    return (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")) and hasattr(value, "__dict__")
