"""Reading all of a stream in a worker, even if the stream would split itself over the workers.

Such a stream, a Hugging Face one for example, asks ``get_worker_info()``. torch has no hook for that call, and a split
that went unnoticed would lose data. So while the stream runs, that function says that this is the only worker.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

T = TypeVar("T")

_END: Any = object()


def worker_and_count() -> tuple[int, int]:
    """Return this worker's id and the worker count, for splitting. A process that loads for itself is 0 of 1."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def actual_worker() -> Any:
    """Return torch's own worker info, for those who ask in order to seed or to observe, and never split."""
    info = get_worker_info()
    return getattr(info, "actual", info)


class _OnlyWorker:
    id, num_workers = 0, 1

    def __init__(self) -> None:
        self.actual = actual_worker()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.actual, name)


def read_whole(stream: Iterable[T]) -> Iterator[T]:
    if (info := get_worker_info()) is None or info.num_workers == 1:
        yield from stream
        return
    # The chain calls iter(stream) at the first next(), so that call is told the same.
    items, only_worker = itertools.chain.from_iterable([stream]), _OnlyWorker()
    while True:
        torch_worker._worker_info = only_worker  # type: ignore[assignment]
        try:
            item = next(items, _END)
        finally:
            torch_worker._worker_info = info
        if item is _END:
            return
        yield item
