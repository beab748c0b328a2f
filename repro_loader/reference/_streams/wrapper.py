"""What the wrappers of streams share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._datasets.wrapper import Wrapper
from .._epochs.epoch import Epoch
from .._epochs.passes import Pass, current_pass
from .._frameworks import find_reader, torch_loaders
from .._frameworks.reader import Reader
from .position import ResumableItems

_CURE = "pass an object whose __iter__ starts afresh"


class StreamWrapper(Wrapper):
    _was_opened = False

    def _items(self, epoch: Epoch) -> Iterator[Any]:
        raise NotImplementedError

    def _open(self) -> Iterable[Any]:
        """An iterator in the place of a stream would give an empty second epoch without a word."""
        stream: Iterable[Any] = getattr(self, self._WRAPS)
        if self._was_opened and _is_single_use(stream):
            kind = type(stream).__name__
            raise RuntimeError(f"{self._WRAPS} is an iterator ({kind}) that an earlier pass has used; {_CURE}")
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
        if (current := current_pass()) is None:
            return self._items_without_a_loader()
        items = current.read_stream(self._clock, lambda epoch: self._items(self._forward(epoch)))
        return ResumableItems(items, self, current) if current.saves_position_of is self._clock else items

    def _items_without_a_loader(self) -> Iterator[Any]:
        # The reader stands for the pass, so it must live as long.
        reader = find_reader(self)
        yield from self._items(self._forward(Pass(reader).epoch_of(self._clock)))


def _is_single_use(source: object) -> bool:
    # A dataset may be its own iterator and rewind in __iter__.
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)
