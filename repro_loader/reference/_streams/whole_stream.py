"""Reading all of a stream in a worker, even if the stream would split itself over the workers.

Such a stream, a Hugging Face one for example, asks ``get_worker_info()`` how many workers there are. So while it runs,
that function returns a view which answers "one". A stream that asks only for the worker's id or seed learns the truth.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from .source import is_single_use

T = TypeVar("T")

_END: Any = object()


def read_whole(stream: Iterable[T]) -> Iterator[T]:
    info = get_worker_info()
    if info is None or info.num_workers == 1:
        yield from stream
        return
    view, count = _WorkerView(info, alone=False), 0
    for item in _read_through(view, stream):
        if view.has_told_both:
            break
        count += 1
        yield item
    if not view.has_told_both:
        return
    if is_single_use(stream):
        raise RuntimeError(
            "the stream splits itself over the workers, so ShardedStream would cut each share again, and it is an "
            "iterator that cannot be started anew. Remove its own split by worker"
        )
    yield from itertools.islice(_read_through(_WorkerView(info, alone=True), stream), count, None)


def _read_through(view: _WorkerView, stream: Iterable[T]) -> Iterator[T]:
    # The chain calls iter(stream) at the first next(), so that call sees the view too.
    items = itertools.chain.from_iterable([stream])
    while True:
        outer, torch_worker._worker_info = torch_worker._worker_info, view  # type: ignore[assignment]
        try:
            item = next(items, _END)
        finally:
            torch_worker._worker_info = outer
        if item is _END:
            return
        yield item


class _WorkerView:
    def __init__(self, info: Any, *, alone: bool) -> None:
        self._info = info
        # This is for those who ask in order to seed or to observe, and never split.
        self.actual = getattr(info, "actual", info)
        self._alone = alone
        self._has_told_id = False
        # The stream knew its true id before it asked for the count, so it has probably taken just a share.
        self.has_told_both = False

    @property
    def id(self) -> int:
        if self._alone:
            return 0
        self._has_told_id = True
        return int(self._info.id)

    @property
    def num_workers(self) -> int:
        if self._has_told_id:
            self.has_told_both = True
            return int(self._info.num_workers)
        self._alone = True
        return 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._info, name)
