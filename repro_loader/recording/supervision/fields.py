"""The fields of samples and batches: which ones the training step uses, and what the conventional ones teach."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from repro_loader.history.lessons import NO_TARGET, FieldUse, Lesson, RaggedSamples, Reach
from repro_loader.history.values.fields import array_library, fields_of
from repro_loader.history.values.rows import Column
from repro_loader.ledger.lessons import ahead
from repro_loader.recording.context import current_pass, here
from repro_loader.recording.supervision.attention import ends_of
from repro_loader.recording.supervision.tensors import COPIES, Call, Origins, has_values, is_whole, table_of

_FEWEST_VALUES = 4  # Fewer are an id, a weight or a rating.
_FEWEST_WORDS = 16  # A table with fewer different labels holds classes.
_GLANCE = 16  # values at the start of a sequence
_QUESTIONS = {"size", "dim", "len", "numel", "hash", "is_floating_point", "record_stream", "is_pinned"}
_OF_SIGNALS = re.compile(r"Image|Audio|Video|Array\dD|(List|Sequence).*float")


def parts_of(value: Any) -> dict[str, Any]:
    def is_numbers(path: str, part: Any) -> bool:
        return bool(path) and isinstance(part, list) and bool(part) and isinstance(part[0], (int, float))

    return dict(fields_of(value, here.scope, is_numbers))


def _is_signal(value: Any, rows: int = 1) -> bool:
    """Tell whether it is a picture, a sound or a vector of features."""
    if array_library(value) in ("torch", "numpy") and not getattr(value, "is_nested", False):
        has_the_type = "float" in str(value.dtype) or ("uint8" in str(value.dtype) and value.ndim > 2)
        return has_the_type and math.prod(value.shape) >= _FEWEST_VALUES * rows
    is_floats = isinstance(value, list) and len(value) >= _FEWEST_VALUES * rows and isinstance(value[0], float)
    return is_floats or array_library(value) == "PIL.Image"


def ragged(samples: list[Any]) -> RaggedSamples | None:
    def is_sequence(value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and all(type(each) is int for each in (*value[:_GLANCE], value[-1]))
        is_array = is_whole(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "iu")
        return is_array and value.ndim == 1 and len(value) > 0

    parts = [{"": each} if is_sequence(each) else parts_of(each) for each in samples]
    columns = [
        [each[path] for each in parts] for path in parts[0] if all(is_sequence(each.get(path)) for each in parts)
    ]
    # A mask ends alike too, but holds no tokens.
    uneven = [each for each in columns if len(set(map(len, each))) > 1 and max(map(int, each[0][:_GLANCE])) > 1]
    endings = [{int(sequence[-1]) for sequence in each} for each in uneven]
    return RaggedSamples([min(each) for each in endings if len(each) == 1]) if uneven else None


def lessons_in(batch: Any, origins: Origins) -> list[Lesson]:
    """Read a batch by the names that transformers has made usual."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return []
    parts = parts_of(batch)
    tables = {name: table for name, value in parts.items() if (table := _whole_numbers(value)) is not None}
    if (tokens := tables.get("input_ids")) is None or tokens.ndim != 2 or not tokens.size:
        return []
    labels, mask = tables.get("labels"), parts.get("attention_mask", 0)
    lesson = Lesson(tokens.shape[1], tokens.ravel(), site=origins.of(parts.get("labels")), fields=list(parts))
    beside = [tables[name] for name in ("attention_mask", "position_ids") if name in tables]
    lesson.companions = [each.ravel() for each in beside if each.shape == tokens.shape]
    if has_values(mask) and mask.shape == (len(tokens), 1, lesson.width, lesson.width):
        visible = mask[:, 0] == 0 if mask.min() < 0 else mask[:, 0] != 0
        lesson.reach = Reach(*(table_of(each).ravel() for each in ends_of(visible)))
    if labels is not None and labels.ndim == 2 and len(labels) == len(tokens):
        labels = labels.clip(min=NO_TARGET)
        if labels.shape == tokens.shape:
            lesson.targets = [labels.ravel()]
        elif len(np.unique(labels)) >= _FEWEST_WORDS or (labels == NO_TARGET).all():  # They are a decoder's.
            given = ahead(labels, -1).ravel()
            return [lesson, Lesson(labels.shape[1], given, [labels.ravel()], site=lesson.site, fields=lesson.fields)]
    return [lesson]


def _whole_numbers(value: Any) -> Column | None:
    table = table_of(value) if is_whole(value) and value.ndim == 2 else value
    return table.astype(np.int32) if isinstance(table, np.ndarray) and table.dtype.kind in "iub" else None


@dataclass
class _Delivery:
    """One batch."""

    signals: set[str]
    lost: dict[str, str]  # the signals that did not get into it, each with the stage that it got to
    used: set[str] = field(default_factory=set)
    is_trained_on: bool = False


class Usage:
    """A tensor of a batch is used once torch does more than move it."""

    def __init__(self) -> None:
        self._loaded: dict[int, set[str]] = {}  # by pass, the signals of its samples
        self._removed: set[str] = set()
        self._deliveries: list[_Delivery] = []
        self._sources: Any = WeakIdKeyDictionary()
        self._models: dict[int, Module] = {}
        self._active: set[int] = set()  # the layers that were called or had a gradient

    def note_removal(self, features: Mapping[str, Any]) -> None:
        self._removed |= {name for name, feature in features.items() if _OF_SIGNALS.search(repr(feature))}

    def note_samples(self, samples: list[Any]) -> None:
        signals = {path for each in samples for path, value in parts_of(each).items() if _is_signal(value)}
        self._loaded.setdefault(current_pass(), set()).update(signals)

    def note_batch(self, batch: Any) -> None:
        parts, loaded = parts_of(batch), self._loaded.get(current_pass(), set())
        tensors = {path: value for path, value in parts.items() if isinstance(value, Tensor)}
        rows = min((each.size(0) for each in tensors.values() if each.ndim), default=1)
        signals = {path for path, value in parts.items() if _is_signal(value, rows)}
        # A signal of a new name may have been made from any of the samples'.
        lost = {} if signals - loaded else {path: "sample" for path in loaded if path not in parts}
        lost |= {} if signals else dict.fromkeys(self._removed, "dataset")
        self._deliveries.append(delivery := _Delivery(signals & tensors.keys(), lost))
        for path, tensor in tensors.items():
            self._sources[tensor] = delivery, path

    def note_call(self, call: Call, result: Any, *, is_training: bool) -> None:
        for operand in call.operands if call.name not in _QUESTIONS else ():
            if source := self._sources.get(operand):
                delivery, path = source
                delivery.is_trained_on |= is_training
                if call.name not in COPIES:
                    delivery.used.add(path)
                if isinstance(result, Tensor) and not result.requires_grad:
                    self._sources[result] = source

    def note_module(self, module: Module, *, is_outermost: bool) -> None:
        self._active.add(id(module))
        if is_outermost and module.training and torch.is_grad_enabled():
            self._models[id(module)] = module

    def so_far(self) -> FieldUse:
        """Call this after a backward pass, while the gradients are there."""
        used = {path for each in self._deliveries for path in each.used}
        trained = [each for each in self._deliveries if each.is_trained_on]
        unused = {path: "batch" for each in trained for path in each.signals - used}
        unused |= {path: stage for each in trained for path, stage in each.lost.items() if path not in used}
        return FieldUse(unused, list(self._idle_layers()), is_complete=bool(self._loaded and self._deliveries))

    def _idle_layers(self) -> Iterator[str]:
        for model in self._models.values():
            for name, layer in model.named_modules():
                trainable = [each for each in layer.parameters(recurse=False) if each.requires_grad]
                if any(each.grad is not None for each in trainable):
                    self._active.add(id(layer))
                if trainable and id(layer) not in self._active:
                    yield name
