"""Which positions a position sees: from the operands of an attention call, or else from a gradient."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from repro_loader.history.lessons import UNKNOWN
from repro_loader.recording.supervision.tensors import Call, has_values, nodes_behind

_HIDING = -9e3  # Masks add -1e4 at least, and biases for distance stay above that.
_MOST_PAIRS = 1 << 27


class Attention:
    def __init__(self) -> None:
        self._masks: Any = WeakIdKeyDictionary()  # for scores that have no values, what has been hidden in them

    def visible_in(self, call: Call, result: Any) -> tuple[int, Tensor] | None:
        """If this is self-attention, return a multiple of its rows, and flags by row, position and position seen."""
        if call.name == "scaled_dot_product_attention":
            query, key, mask = call.argument(0, "query"), call.argument(1, "key"), call.argument(3, "attn_mask")
            shape = (*query.shape[:-1], key.shape[-2])
            hidden = [~mask] if mask is not None and mask.dtype is torch.bool else self._hidden_by(mask)
            return _visible(shape, hidden, is_causal=call.argument(5, "is_causal", False))
        if call.name == "multi_head_attention_forward" and call.args[0].ndim == 3:
            (length, rows, _), heads, keys = call.args[0].shape, call.args[4], len(call.args[1])
            pairs, padding = (self._hidden_by(call.kwargs.get(name)) for name in ("attn_mask", "key_padding_mask"))
            hidden = [each.reshape(rows, heads, length, keys) if each.ndim == 3 else each for each in pairs]
            hidden += [each[:, None, None] for each in padding]
            return _visible((rows, heads, length, keys), hidden, is_causal=call.kwargs.get("is_causal", False))
        if not isinstance(result, Tensor) or result.ndim < 3 or result.shape[-1] != result.shape[-2]:
            return None
        if call.name == "softmax":
            return _visible(result.shape, [result == 0] if has_values(result) else self._hidden_by(call.operands[0]))
        if not has_values(result):
            self._masks[result] = self._hidden_after(call)
        return None

    def _hidden_by(self, mask: Tensor | None) -> list[Tensor]:
        if mask is None or not has_values(mask):
            return [] if mask is None else self._masks.get(mask, [])
        return [mask if mask.dtype is torch.bool else mask < _HIDING]

    def _hidden_after(self, call: Call) -> list[Tensor]:
        if call.name == "where":
            condition = next(each for each in call.operands if each.dtype is torch.bool)
            is_kept = not has_values(next(each for each in call.args if each is not condition))
            return [~condition if is_kept else condition] if has_values(condition) else []
        takes_a_mask = call.name in ("masked_fill", "add", "iadd", "radd")
        operands = [each for each in call.operands if takes_a_mask or not has_values(each)]
        return [hidden for each in operands for hidden in self._hidden_by(each)]


def _visible(shape: tuple[int, ...], hidden: list[Tensor], *, is_causal: bool = False) -> tuple[int, Tensor] | None:
    rows, length = shape[0], shape[-1]
    if len(shape) < 3 or shape[-2] != length or rows * length**2 > _MOST_PAIRS:
        return None
    everything = torch.ones((1,) * (len(shape) - 2) + (length, length), dtype=torch.bool, device="cpu")
    visible = functools.reduce(lambda seen, mask: seen & ~mask.cpu(), hidden, everything)
    visible = visible.reshape(len(visible), -1, length, length).any(1)
    return rows, visible.tril() if is_causal else visible


def ends_of(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first and the last true place along the last axis."""
    flags, sees_any = visible.to(torch.uint8), visible.any(-1)
    first, last = flags.argmax(-1), flags.shape[-1] - 1 - flags.flip(-1).argmax(-1)
    return first.where(sees_any, UNKNOWN), last.where(sees_any, UNKNOWN)


def inputs_behind(score: Tensor, embedded: Tensor) -> Tensor | None:
    """Return flags for the tokens that one score depends on, unless asking would run code of the script's."""
    # A Python node is a hook, a checkpoint or a sharded layer.
    if any(isinstance(node, BackwardCFunction) for node in nodes_behind(score)):
        return None
    (gradient,) = torch.autograd.grad(score, embedded, retain_graph=True, allow_unused=True)
    return None if gradient is None else (gradient != 0).any(-1).cpu()
