"""Finding the pieces inside a loader or a dataset, and passing an epoch or a state through."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Sampler

_MEMBERS_TO_TRY = 64
_STATE_METHODS = ("state_dict", "load_state_dict")


def forward_epoch(*targets: object, epoch: int, except_to: type | tuple[()] = ()) -> None:
    """Call ``set_epoch`` on each target or, where it has none, on whatever it wraps."""
    for target in targets:
        if target is None or isinstance(target, except_to):
            continue
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)
        elif isinstance(target, ConcatDataset | ChainDataset):
            forward_epoch(*target.datasets, epoch=epoch, except_to=except_to)
        else:
            parts = (getattr(target, name, None) for name in ("batch_sampler", "sampler", "dataset"))
            forward_epoch(*(part for part in parts if part is not target), epoch=epoch, except_to=except_to)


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
        is_container = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
        return [value] if is_container and hasattr(value, "__dict__") else []
    members: Any = value.values() if isinstance(value, dict) else value
    # A list may hold millions of samples, so its first members speak for it.
    has_parts = any(isinstance(member, Dataset | Sampler) for member in itertools.islice(members, _MEMBERS_TO_TRY))
    return list(members) if has_parts else []


def lend_state(owner: object, borrower: object) -> None:
    """Give ``borrower`` the state of ``owner``, if that has one and the borrower's class has none of its own.

    Frameworks take the methods' presence as a promise, and from Python 3.12 on look for them without ``__getattr__``.
    """
    if has_state(owner) and not any(hasattr(type(borrower), name) for name in _STATE_METHODS):
        vars(borrower).update({name: getattr(owner, name) for name in _STATE_METHODS})


def has_state(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in _STATE_METHODS)
