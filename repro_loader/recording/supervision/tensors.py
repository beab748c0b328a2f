"""Follow tensors through torch's calls: which position each entry stands for, and which line built the labels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from repro_loader.history.values.rows import Column
from repro_loader.recording.callsite import callers, is_users, location, origin

PRODUCTS = {"linear", "matmul", "mm", "einsum"}
COPIES = {"to", "cuda", "cpu", "pin_memory", "contiguous", "clone", "detach", "data"}
_RESHAPES = {"view", "reshape"}
_LAYOUTS = {
    *_RESHAPES,
    *("flatten", "transpose", "permute", "swapaxes", "movedim", "t", "T", "mT", "squeeze", "unsqueeze", "roll", "flip"),
    *("getitem", "narrow", "select", "index_select", "chunk", "split", "tensor_split", "unbind"),
}
_CARRIERS = {*COPIES, *_LAYOUTS - {"getitem", "roll"}, "long", "stack", "cat", "as_tensor"}

_MOST_ORIGINS = 1 << 16


class Call(NamedTuple):
    name: str  # without underscores at its ends, so that an operator, a method and its in-place form are one
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    @property
    def operands(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.kwargs.values())))


def tensors_in(value: Any) -> Iterator[Tensor]:
    for each in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, (list, tuple)) and each and isinstance(each[0], Tensor):
            yield from tensors_in(each)


def has_values(value: Any) -> bool:
    """A subclass may be hollow, or spread over the ranks."""
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested)


def is_whole(value: Any) -> bool:
    return has_values(value) and not (value.is_floating_point() or value.is_complex())


def table_of(tensor: Tensor) -> Column:
    return tensor.detach().to("cpu", torch.int64, copy=True).numpy()


def nodes_behind(tensor: Tensor, but: Collection[Any] = ()) -> Iterator[Any]:
    """Yield the nodes of the graph that a gradient reaches without passing any of these."""
    nodes, seen = [tensor.grad_fn], {None, *but}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            yield node
            nodes += [following for following, _ in node.next_functions]  # type: ignore[union-attr]


class Places:
    """Scores are sliced and reshaped on their way to the loss. The same calls, made on numbered places, undo that."""

    def __init__(self) -> None:
        self._made_by: Any = WeakIdKeyDictionary()

    def note(self, call: Call, result: Any, moment: int) -> None:
        for number, each in enumerate(tensors_in(result)):
            if each.requires_grad and not any(each is operand for operand in call.operands):
                self._made_by[each] = call, number, moment

    def of(self, scores: Tensor, numbered: Callable[[Tensor, int], Tensor | None]) -> Tensor | None:
        """Return `scores` with the number of its place instead of each vector, or None if the trail is lost.

        `numbered` gives that for a tensor which has a vector for each token of a table that was given by a moment.
        """
        if scores not in self._made_by:
            return None
        call, number, moment = self._made_by[scores]
        if call.name not in _LAYOUTS:
            sources = [each for each in call.operands if each.requires_grad and _is_source(call, each, scores)]
            found = self.of(sources[0], numbered) if len(sources) == 1 else None
            has_lost_some = len(sources) == 1 and sources[0] in self._made_by
            return found if has_lost_some else numbered(scores, moment)
        source = call.operands[0]
        if (places := self.of(source, numbered)) is None:
            return numbered(scores, moment) if _is_turned(source, scores) else None
        if call.name in _RESHAPES:
            keeps_vectors = places.shape[-1] == 1 and scores.shape[-1:] == source.shape[-1:]
            return places.reshape(*scores.shape[:-1], 1) if keeps_vectors else None
        try:
            moved: Tensor | tuple[Tensor, ...] = call.function(places.to(source.device), *call.args[1:], **call.kwargs)
            return moved if isinstance(moved, Tensor) else moved[number]
        except (IndexError, RuntimeError, TypeError):  # The call picks among the values of a vector.
            return None


def _is_source(call: Call, operand: Tensor, result: Tensor) -> bool:
    if call.name in PRODUCTS:
        return operand is call.operands[0] and operand.shape[:-1] == result.shape[:-1]
    return operand.shape == result.shape


def _is_turned(source: Tensor, result: Tensor) -> bool:
    """Tell whether a layer with another layout, such as a convolution, may have made it, with no position left out."""
    return source.numel() == result.numel() and (source.ndim != 3 or source.shape[-1:] != result.shape[-1:])


class Origins:
    """For each tensor of whole numbers, the last line that did more than move it."""

    def __init__(self) -> None:
        self._sites: Any = WeakIdKeyDictionary()

    def of(self, tensor: Any) -> str:
        return self._sites.get(tensor, "") if isinstance(tensor, Tensor) else ""

    def note(self, call: Call, result: Any, *, is_loading: bool, is_in_the_model: bool) -> None:
        made = call.args[0] if call.name == "setitem" else result
        if not is_whole(made) or not made.ndim or len(self._sites) > _MOST_ORIGINS:
            return
        inherited = next(filter(None, map(self.of, call.operands[:1])), "")
        only_moves = call.name in _CARRIERS or (call.name == "getitem" and not is_loading)
        if is_in_the_model or (inherited and only_moves):
            self._sites[made] = inherited
        else:
            # What torch's own fetcher does is not the work of the loop that called it.
            frames = itertools.takewhile(lambda each: each.f_code.co_name != "_next_data", callers())
            frame = next((each for each in frames if origin(each.f_code.co_filename) != "torch"), None)
            is_author = frame and (is_users(frame) or (is_loading and not inherited) or call.name == "setitem")
            self._sites[made] = location(frame) if frame and is_author else inherited
