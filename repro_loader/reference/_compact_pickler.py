"""Pickling a view of a tensor without the rest of its storage."""

from __future__ import annotations

import pickle
from typing import Any

import torch


class CompactPickler(pickle.Pickler):
    """torch pickles a tensor's whole storage, so each row of a table would carry the table."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not _is_part_of_its_storage(value):
            return NotImplemented
        own = value.detach().clone().requires_grad_(value.requires_grad).as_subclass(type(value))
        vars(own).update(vars(value))
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]


def _is_part_of_its_storage(tensor: torch.Tensor) -> bool:
    # A parameter is pickled through a plain tensor, which comes here in its turn.
    if tensor.layout != torch.strided or tensor.is_nested or isinstance(tensor, torch.nn.Parameter):
        return False
    return tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
