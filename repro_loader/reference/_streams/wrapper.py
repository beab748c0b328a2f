"""What the wrappers of streams share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._datasets.wrapper import Wrapper
from .._epochs.epoch import Origin
from .._epochs.passes import Plan
from .._frameworks import find_reader, torch_loaders
from .._frameworks.reader import Reader
from .position import ResumableItems

_CURE = "pass an object whose __iter__ starts afresh"


class StreamWrapper(Wrapper):
    _was_opened = False

    def _items(self, epoch: int) -> Iterator[Any]:
        raise NotImplementedError

    def _open(self) -> Iterable[Any]:
        stream: Iterable[Any] = getattr(self, self._WRAPS)
        if self._was_opened:
            require_second_pass(self._WRAPS, stream)
        self._was_opened = True
        return stream

    def _check_pass(self, reader: Reader) -> None:
        super()._check_pass(reader)
        # A forked copy of an iterator over memory is sound, and nothing tells it from one over a file.
        if torch_loaders.has_workers(reader.iterator) and _is_single_use(stream := getattr(self, self._WRAPS)):
            raise ValueError(
                f"{self._WRAPS} is an iterator ({type(stream).__name__}). If it reads an open file or a socket, the "
                f"workers share one position in it, so items are lost and later epochs are empty; {_CURE}"
            )

    def __iter__(self) -> Iterator[Any]:
        if (plan := self._plan()) is None:
            return self._items_without_a_loader()
        items = self._items_in_a_loader(plan)
        return ResumableItems(items, self, plan) if plan.saves_position and plan.refusal is None else items

    def _items_without_a_loader(self) -> Iterator[Any]:
        reader = find_reader(self)
        self._check_pass(reader)
        epoch = self._forward(self._clock.choose(reader))
        self._clock.guard.watch(reader)
        yield from self._items(epoch.key)

    def _items_in_a_loader(self, plan: Plan) -> Iterator[Any]:
        """A dataset around this one may read it several times in one pass, and each time it draws afresh."""
        epoch = self._epoch_to_read()
        yield from self._items(epoch.key_of_part(0 if epoch.origin is Origin.SET else plan.rounds))
        plan.rounds, plan.is_being_read = plan.rounds + 1, False


def require_second_pass(name: str, source: object) -> None:
    """An iterator in the place of a stream would give an empty epoch without a word."""
    if _is_single_use(source):
        raise RuntimeError(f"{name} is an iterator ({type(source).__name__}) that an earlier pass has used; {_CURE}")


def _is_single_use(source: object) -> bool:
    # A dataset may be its own iterator and rewind in __iter__.
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)
