"""What the wrappers of streams share: beginning a pass, and a position in it that a ``StatefulDataLoader`` saves."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module
from torch.utils.data import IterableDataset

from .._datasets.wrapper import Wrapper
from .._epochs.clock import Epoch
from .._epochs.passes import Pass, Piece, current_pass
from .._frameworks import Reader, find_reader, torch_loaders
from .._parts import has_state, parts_of
from .._ranks import Replica

_CURE = "pass an object whose __iter__ starts afresh"
_CURES = {
    "num_replicas": "Resume on the same number of ranks, and change it between epochs",
    "epoch": "Call its set_epoch with the saved epoch or, after an epoch's last step, resume with a plain DataLoader",
    "inner state": "Make its order depend on set_epoch alone, or give it to StatefulDataLoader unwrapped",
}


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
        reader = find_reader(Reader(self))
        yield from self._items(self._forward(Pass(reader).epoch_of(self._clock)))


def _is_single_use(source: object) -> bool:
    # A dataset may be its own iterator and rewind in __iter__.
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


class ResumableItems(Iterator[Any]):
    """It resumes by reading the epoch again up to the saved item, and then checks that it is where it was."""

    def __init__(self, items: Iterator[Any], stream: Piece, current: Pass) -> None:
        self._items, self._clock, self._pass = items, stream._clock, current
        parts = list(parts_of(stream))
        self._replicas = [part.num_replicas for part in parts if isinstance(part, Replica)]
        # A transform may be a module, whose state is no position.
        self._stateful = next((part for part in parts if has_state(part) and not isinstance(part, Module)), None)
        self._position = 0
        self._to_restore: dict[str, Any] = {}

    def __next__(self) -> Any:
        if self._to_restore:
            self._restore()
        item = next(self._items)
        self._position += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        if self._to_restore or not self._position:
            return self._to_restore or {"position": 0}
        inner = re.sub(r" at 0x\w+", "", repr(None if self._stateful is None else self._stateful.state_dict()))
        place = {"epoch": self._pass.epoch_of(self._clock).key, "num_replicas": self._replicas}
        return {"position": self._position, **place, "inner state": hashlib.sha256(inner.encode()).hexdigest()[:16]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The loader may throw this pass away, so nothing is read yet.
        self._to_restore = state

    def _restore(self) -> None:
        saved, self._to_restore = self._to_restore, {}
        self._position = sum(1 for _ in itertools.islice(self._items, saved["position"]))
        found = self.state_dict()
        for name, cure in _CURES.items():
            if found.get(name) != saved.get(name):
                raise ValueError(
                    f"a StatefulDataLoader saved the stream in mid-epoch with {name}={saved.get(name)}, but reading it "
                    f"again gives {found.get(name)}. {cure}"
                )
